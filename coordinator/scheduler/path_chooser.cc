#include "coordinator/scheduler/path_chooser.h"

#include <algorithm>
#include <cmath>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

constexpr double kLearningRate = 0.5;
// What is left of an error at twice or half the length, and with another chunk.
constexpr double kReach = 0.7;
constexpr double kChunkReach = 0.95;
// A path that has not been timed near a length gets the benefit of this much doubt.
constexpr double kOptimism = 0.08;
// An error fades by this with each prompt that takes another path, so one bad run is not final.
constexpr double kFading = 0.98;
// Each chunk streams all absent experts, so a chunk may outgrow the limit that is set for the sake
// of decoding sequences, if they wait at most this many times as long for their next token.
constexpr double kMostStall = 1.5;

int Magnitude(int tokens) { return static_cast<int>(std::lround(std::log2(tokens))); }

double Interpolate(const v1::PromptOption& option, double tokens) {
  const int below = std::min(static_cast<int>(std::log2(tokens)), option.seconds_size() - 2);
  return std::lerp(option.seconds(below), option.seconds(below + 1),
                   std::ldexp(tokens, -below) - 1);
}

// The table has no points between whole numbers of full chunks.
double Predict(const v1::PromptOption& option, int chunks, int chunk_rows) {
  const double full = option.chunk_rows();
  return Interpolate(option, chunks * full) * Interpolate(option, chunk_rows) /
         Interpolate(option, full);
}

}  // namespace

PathChooser::Kind::Kind(const Choice& choice)
    : path(choice.path), chunk(Magnitude(choice.chunk_rows)), length(Magnitude(choice.tokens)) {}

double PathChooser::Correction(const Kind& kind) const {
  double trust = 0;
  double error = 0;
  for (const auto& [other, known] : errors_) {
    const int distance = std::abs(other.length - kind.length);
    const double weight =
        std::pow(kReach, distance) * (distance == 0 && other.chunk != kind.chunk ? kChunkReach : 1);
    if (other.path != kind.path || weight <= trust) continue;
    trust = weight;
    error = known;
  }
  return std::exp(std::lerp(-kOptimism, error, trust));
}

PathChooser::Choice PathChooser::Choose(int tokens, int most_rows, int decode_rows) const {
  const int smallest = std::ranges::min(options_, {}, &v1::PromptOption::chunk_rows).chunk_rows();
  Choice best;
  double best_seconds = HUGE_VAL;
  for (const v1::PromptOption& option : options_) {
    const auto rows_within = [&](int limit) {
      return DivideUp(tokens, DivideUp(tokens, std::max(limit, 1)));
    };
    int rows = rows_within(option.chunk_rows() - decode_rows);
    if (rows > most_rows &&
        Interpolate(option, rows) > kMostStall * Interpolate(option, std::max(most_rows, 1))) {
      if (option.chunk_rows() > smallest) continue;
      rows = rows_within(most_rows);
    }
    const int chunks = DivideUp(tokens, rows);
    const Choice choice = {option.path(), option.chunk_rows(), rows, tokens,
                           Predict(option, chunks, rows)};
    const double seconds = choice.predicted_seconds * Correction(Kind(choice));
    if (seconds >= best_seconds) continue;
    best_seconds = seconds;
    best = choice;
  }
  return best;
}

void PathChooser::Learn(const Choice& choice, double seconds) {
  if (seconds <= 0) return;
  const Kind kind(choice);
  for (auto& [other, error] : errors_) {
    if (other.length == kind.length && other != kind && error > 0) error *= kFading;
  }
  const double error = std::log(seconds / choice.predicted_seconds);
  double& known = errors_.try_emplace(kind, error).first->second;
  known = std::lerp(known, error, kLearningRate);
}

}  // namespace yoke
