// The router's top-k and softmax, by one warp for each row.
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/operands.h"
#include "kernels/sampling_math.h"

namespace yoke::cuda {

// The index takes the place of the logit's last 9 bits, so that one 32-bit maximum finds both.
// Logits within 1 part in 16,000 count as tied, which is finer than the activations' rounding.
inline constexpr uint32_t kExpertBits = kMaxExperts - 1;
static_assert(std::has_single_bit(static_cast<unsigned>(kMaxExperts)));

template <int kPerLane>
YOKE_DEVICE uint32_t BestKeysAmong(const float* logits, int experts, int count) {
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarp + Lane();
    const uint32_t value = expert < experts ? OrderedBits(logits[expert]) : 0;
    keys[i] = (value | kExpertBits) - expert;
  }
  uint32_t mine = 0;
  for (int rank = 0; rank < count; ++rank) {
    uint32_t best = keys[0];
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) best = max(best, keys[i]);
    best = MaxLanes(best);
    if (Lane() == rank) mine = best;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = keys[i] == best ? 0 : keys[i];
  }
  return mine;
}

// Gives lane i < count the key of the i-th best expert.
YOKE_DEVICE uint32_t BestKeys(const float* logits, int experts, int count) {
  return experts <= 4 * kWarp ? BestKeysAmong<4>(logits, experts, count)
                              : BestKeysAmong<kMaxExperts / kWarp>(logits, experts, count);
}

YOKE_DEVICE int ExpertOf(uint32_t key) { return static_cast<int>(~key & kExpertBits); }

// Gives lane i < count the i-th best expert and its weight in a softmax over those.
YOKE_DEVICE Choice ChooseExperts(const float* logits, int experts, int count) {
  const bool chosen = Lane() < count;
  const int expert = ExpertOf(BestKeys(logits, experts, count));
  const float logit = chosen ? logits[expert] : 0;
  const float best = __shfl_sync(kAllLanes, logit, 0);
  const float share = chosen ? expf(logit - best) : 0;
  return {expert, share / SumLanes(share)};
}

}  // namespace yoke::cuda
