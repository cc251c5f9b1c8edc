// Where GPUs change from one way of exchanging to another. The cost model and the workers share it.
#pragma once

#include <cstdint>

namespace yoke {

// The direct path joins up to so many ranks of one host. Larger exchanges are those of prompts.
inline constexpr int kMaxDirectRanks = 4;
inline constexpr int64_t kMostDirectBytes = int64_t{512} * 1024;

// Beyond two ranks NCCL adds in another order, so timings would decide the bits of an exact plan.
constexpr bool MayExchangeDirectly(int ranks, bool is_exact) {
  return ranks > 1 && ranks <= (is_exact ? 2 : kMaxDirectRanks);
}

// With packed terms each rank sends its own to all others, which from four ranks on is no fewer
// bytes than a ring of floats.
inline constexpr int kMostPackingRanks = 3;

// Whether the terms of a block's all-reduce travel in 16 bits.
constexpr bool PacksTerms(int ranks, int64_t floats) {
  return ranks <= kMostPackingRanks && floats * int64_t{sizeof(float)} > kMostDirectBytes;
}

}  // namespace yoke
