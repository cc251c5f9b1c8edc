// Plain double-precision versions of the ops, which also work out their own tolerances.
//
// Each result carries the variance of the error that the op contract permits. A rounding to steps
// of s is a uniform error of variance s * s / 12, and sums and products pass those errors on. Such
// errors have lighter tails than a normal distribution, so a right result lies beyond kDeviations
// standard deviations less than once in 10^11 values. That is 4% of a typical result with 8-bit
// activations, 0.2% with float16, and 0.001% with float32.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernels/operands.h"
#include "tests/kernels/reference/random_data.h"

namespace yoke::testing {

inline constexpr double kDeviations = 7;

// The largest relative error of one rounding.
inline constexpr double kFloat32Rounding = 0x1p-24;
inline constexpr double kFloat16Rounding = 0x1p-11;

struct Estimate {
  double value = 0;
  double variance = 0;
};

// An empty row stands for a padding row, whose results are unspecified.
using Row = std::vector<Estimate>;
using Table = std::vector<Row>;

Table Exactly(std::span<const float> values, int width);

// Says where `actual`, whose rows lie `stride` apart, departs from `expected`, or returns nothing.
std::string Mismatches(std::span<const float> actual, int stride, const Table& expected);

Table RmsNorm(const Table& input, std::span<const float> weights, double epsilon);

// `rounding` is that of the operands of a product: both its input and its weights.
Table Multiply(const Weights& weights, const Table& input, double rounding);
Table GateUpGemm(const Weights& gate, const Weights& up, const Table& input, double rounding,
                 float limit = kNoLimit);

// (keep ? residual : 0) + scale * output.
Table AddTo(const Table& residual, const Table& output, bool keep, double scale);

struct Expert {
  Weights gate, up, down;
  bool present = true;
};

// The chosen experts of a row, best first.
std::vector<int> BestExperts(const Row& logits, int count);

// Whether the permitted errors could change which experts are chosen.
bool IsNearTie(const Row& logits, int count);

// The weighted sum of each row's experts.
Table RunMoe(const Table& input, const Table& logits, std::span<const Expert> experts,
             int experts_per_row, double rounding);

// The keys and values of one sequence. The pointers in an Attention are host pointers here.
class ReferenceSequence {
 public:
  int length() const { return static_cast<int>(keys_.size()); }

  // Stores the keys and values of the next position.
  void Append(const Attention& attention, std::span<const float> qkv, KvType type);

  // The result of the position last appended, whose row was `qkv`.
  Row Attend(const Attention& attention, std::span<const float> qkv) const;

 private:
  Table keys_;
  Table values_;
};

// All tokens, best first and ties to the lowest.
std::vector<int> RankTokens(std::span<const float> logits);
double LogSumExp(std::span<const float> logits);

// The tokens that may be drawn after `sequence`: one, unless a filter's edge or the race between
// two tokens is closer than float32 can tell.
std::vector<int> PossibleDraws(std::span<const float> logits, const Sampling& sampling,
                               std::span<const int32_t> sequence);

}  // namespace yoke::testing
