#include "worker/collectives/collectives.h"

#include <cmath>
#include <functional>
#include <vector>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

using Kind = Exchange::Kind;

// NCCL moves small and large messages by different protocols.
constexpr int kFewFloats = 4096;
constexpr int kManyFloats = 256 * 1024;

// Small whole numbers, whose sums are exact, and which differ between ranks and places.
float ValueOf(int rank, int index) { return static_cast<float>((rank + 1) * (index % 251 + 1)); }

class Checker {
 public:
  Checker(Collectives& collectives, Backend& backend, int rank, int ranks)
      : collectives_(collectives), backend_(backend), rank_(rank), ranks_(ranks) {}

  absl::Status Check(const char* name, const Exchange& exchange, int count) {
    if (!exchange.involves(rank_)) return absl::OkStatus();
    const bool receives = exchange.kind != Kind::kReduce || rank_ == exchange.to;
    return Compare(
        name, count, [&](float* data) { collectives_.Run(exchange, data, BytesOf(count)); },
        [&](int i) {
          if (!exchange.sums()) return ValueOf(exchange.from, i);
          return receives ? ValueOf(0, i) * SumOfFactors() : ValueOf(rank_, i);
        });
  }

  absl::Status CheckSumsAndBroadcast() {
    RETURN_IF_ERROR(Check("all-reduce", {Kind::kAllReduce}, kFewFloats));
    RETURN_IF_ERROR(Check("all-reduce", {Kind::kAllReduce}, kManyFloats));
    RETURN_IF_ERROR(CheckFusedAllReduce());
    RETURN_IF_ERROR(Check("reduce", {Kind::kReduce}, kFewFloats));
    return Check("broadcast", {Kind::kBroadcast}, kFewFloats);
  }

  // As in a decode step, nothing comes between the exchanges. Each after the first multiplies the
  // values by the number of ranks, which is exact for up to four.
  absl::Status CheckSeries() {
    constexpr int kRounds = 8;
    const double factor = SumOfFactors() * std::pow(ranks_, kRounds - 1);
    const auto series = [&](float* data) {
      for (int round = 0; round < kRounds; ++round) {
        collectives_.Run({Kind::kAllReduce}, data, BytesOf(kFewFloats));
      }
    };
    return Compare("series of all-reduces", kFewFloats, series,
                   [&](int i) { return static_cast<float>(ValueOf(0, i) * factor); });
  }

  absl::Status CheckGather() {
    constexpr int kRows = 2;
    constexpr int kColumnsPerRank = 1024;
    const int width = ranks_ * kColumnsPerRank;
    std::vector<Interval> columns(ranks_);
    for (int i = 0; i < ranks_; ++i) columns[i] = Interval{i, i + 1} * kColumnsPerRank;
    return Compare(
        "gather", kRows * width,
        [&](float* data) { collectives_.GatherColumns(0, kRows, {data, width}, columns); },
        [&](int i) { return ValueOf(rank_ == 0 ? i % width / kColumnsPerRank : rank_, i); });
  }

 private:
  // The values have few enough bits to be packed without loss.
  absl::Status CheckFusedAllReduce() {
    const auto exchange = [&](float* data) {
      if (collectives_.FusedAllReduce({Kind::kAllReduce}, data, nullptr, kManyFloats)) return;
      collectives_.Run({Kind::kAllReduce}, data, BytesOf(kManyFloats));
    };
    return Compare("all-reduce of a prompt", kManyFloats, exchange,
                   [&](int i) { return ValueOf(0, i) * SumOfFactors(); });
  }

  float SumOfFactors() const { return static_cast<float>(ranks_ * (ranks_ + 1)) / 2; }

  static int64_t BytesOf(int floats) { return floats * int64_t{sizeof(float)}; }

  // Runs `exchange` on this rank's values, and compares the result with `expected(index)`.
  absl::Status Compare(const char* name, int count, const std::function<void(float*)>& exchange,
                       const std::function<float(int)>& expected) {
    std::vector<float> values(count);
    for (int i = 0; i < count; ++i) values[i] = ValueOf(rank_, i);
    ASSIGN_OR_RETURN(const Buffer buffer, backend_.Allocate(BytesOf(count)));
    backend_.CopyIn(values.data(), buffer.get(), BytesOf(count));
    exchange(reinterpret_cast<float*>(buffer.get()));
    backend_.CopyOut(buffer.get(), values.data(), BytesOf(count));
    RETURN_IF_ERROR(backend_.Finish());
    RETURN_IF_ERROR(collectives_.status());
    for (int i = 0; i < count; ++i) {
      if (values[i] == expected(i)) continue;
      return absl::DataLossError(absl::StrFormat(
          "the link between the ranks corrupts data: a test %s gave rank %d %g instead of %g", name,
          rank_, values[i], expected(i)));
    }
    return absl::OkStatus();
  }

  Collectives& collectives_;
  Backend& backend_;
  int rank_;
  int ranks_;
};

}  // namespace

absl::Status CheckCollectives(Collectives& collectives, Backend& backend, int rank, int ranks) {
  Checker checker(collectives, backend, rank, ranks);
  RETURN_IF_ERROR(checker.CheckSumsAndBroadcast());
  for (int from = 0; from < ranks; ++from) {
    RETURN_IF_ERROR(checker.Check("send", {Kind::kSend, from, (from + 1) % ranks}, kManyFloats));
  }
  return checker.CheckGather();
}

absl::Status CheckDirectLink(Collectives& link, Backend& backend, int rank, int ranks) {
  Checker checker(link, backend, rank, ranks);
  RETURN_IF_ERROR(checker.CheckSumsAndBroadcast());
  RETURN_IF_ERROR(checker.CheckGather());
  return checker.CheckSeries();
}

}  // namespace yoke
