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

YOKE_DEVICE uint32_t KeyOf(float logit, int expert) {
  return (OrderedBits(logit) | kExpertBits) - expert;
}

template <int kPerLane>
YOKE_DEVICE uint32_t BestKeysAmong(const float* logits, int experts, int count) {
  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarp + Lane();
    keys[i] = expert < experts ? KeyOf(logits[expert], expert) : 0;
  }
  // Each lane offers its best key, and holds its second ready. Few lanes win more than twice.
  uint32_t first = 0;
  uint32_t second = 0;
  uint32_t winner = 0;
  uint32_t mine = 0;
#pragma unroll 1
  for (int rank = 0; rank < count; ++rank) {
    if (__any_sync(kAllLanes, first == 0)) {
      first = second = 0;
#pragma unroll
      for (uint32_t key : keys) {
        if (rank > 0 && key >= winner) key = 0;
        second = max(second, min(first, key));
        first = max(first, key);
      }
    }
    winner = MaxLanes(first);
    if (Lane() == rank) mine = winner;
    if (first == winner) first = second, second = 0;
  }
  return mine;
}

// Gives lane i < count the key of the i-th best expert.
YOKE_DEVICE uint32_t BestKeys(const float* logits, int experts, int count) {
  return experts <= 4 * kWarp ? BestKeysAmong<4>(logits, experts, count)
                              : BestKeysAmong<kMaxExperts / kWarp>(logits, experts, count);
}

YOKE_DEVICE int ExpertOf(uint32_t key) { return static_cast<int>(~key & kExpertBits); }

// Lane i < count gives the i-th best logit, and gets its weight in a softmax over those.
YOKE_DEVICE float SoftmaxOfChosen(float logit, int count) {
  const float best = __shfl_sync(kAllLanes, logit, 0);
  const float share = Lane() < count ? expf(logit - best) : 0;
  return share / SumLanes(share);
}

// Gives lane i < count the i-th best expert and its weight.
YOKE_DEVICE Choice ChooseExperts(const float* logits, int experts, int count) {
  const int expert = ExpertOf(BestKeys(logits, experts, count));
  return {expert, SoftmaxOfChosen(Lane() < count ? logits[expert] : 0, count)};
}

}  // namespace yoke::cuda
