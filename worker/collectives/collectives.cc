#include "worker/collectives/collectives.h"

#include <vector>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

constexpr int kRows = 2;
constexpr int kColumnsPerRank = 1024;

// Small whole numbers, whose sums are exact, and which differ between ranks and places.
float ValueOf(int rank, int index) { return static_cast<float>((rank + 1) * (index % 251 + 1)); }

// Runs `exchange` on this rank's values, and compares the result with `expected(index)`.
template <typename Exchange, typename Expected>
absl::Status Check(const char* name, Collectives& collectives, Backend& backend, int rank,
                   int count, const Exchange& exchange, const Expected& expected) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = ValueOf(rank, i);
  const int64_t bytes = count * int64_t{sizeof(float)};
  ASSIGN_OR_RETURN(const Buffer buffer, backend.Allocate(bytes));
  backend.CopyIn(values.data(), buffer.get(), bytes);
  exchange(reinterpret_cast<float*>(buffer.get()));
  backend.CopyOut(buffer.get(), values.data(), bytes);
  RETURN_IF_ERROR(backend.Finish());
  RETURN_IF_ERROR(collectives.status());
  for (int i = 0; i < count; ++i) {
    if (values[i] == expected(i)) continue;
    return absl::DataLossError(
        absl::StrFormat("the link between the ranks corrupts data: a test %s gave rank %d %g "
                        "instead of %g (between "
                        "GPUs, NCCL_P2P_DISABLE=1 avoids faulty peer-to-peer access)",
                        name, rank, values[i], expected(i)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCollectives(Collectives& collectives, Backend& backend, int rank, int ranks) {
  const int width = ranks * kColumnsPerRank;
  const int count = kRows * width;
  const int sum_of_factors = ranks * (ranks + 1) / 2;
  std::vector<Interval> columns(ranks);
  for (int i = 0; i < ranks; ++i) columns[i] = Interval{i, i + 1} * kColumnsPerRank;

  RETURN_IF_ERROR(Check(
      "sum", collectives, backend, rank, count, [&](float* data) { collectives.Sum(data, count); },
      [&](int i) { return ValueOf(0, i) * static_cast<float>(sum_of_factors); }));
  RETURN_IF_ERROR(Check(
      "gather", collectives, backend, rank, count,
      [&](float* data) { collectives.GatherColumns(kRows, {data, width}, columns); },
      [&](int i) { return ValueOf(rank == 0 ? i % width / kColumnsPerRank : rank, i); }));
  return Check(
      "broadcast", collectives, backend, rank, count,
      [&](float* data) { collectives.Broadcast(data, count * int64_t{sizeof(float)}); },
      [&](int i) { return ValueOf(0, i); });
}

}  // namespace yoke
