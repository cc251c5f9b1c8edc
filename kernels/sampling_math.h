// The arithmetic of sampling that both back ends share, so that a seed means the same on each.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/operands.h"
#include "kernels/portable.h"

namespace yoke {

// An integer that orders as `value` does. A NaN is the largest, so that no choice of the best hides
// it.
YOKE_PORTABLE uint32_t OrderedBits(float value) {
  if (std::isnan(value)) return ~0U;
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);  // Adding 0 turns -0 into +0.
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

YOKE_PORTABLE float FromOrderedBits(uint32_t bits) {
  return std::bit_cast<float>((bits >> 31) != 0 ? bits & 0x7FFFFFFFU : ~bits);
}

// Orders candidates by value, and ties by lowest index first. No key is 0.
YOKE_PORTABLE uint64_t RankKey(float value, int index) {
  return uint64_t{OrderedBits(value)} << 32 | ~static_cast<uint32_t>(index);
}
YOKE_PORTABLE int KeyIndex(uint64_t key) { return static_cast<int>(~static_cast<uint32_t>(key)); }
YOKE_PORTABLE float KeyValue(uint64_t key) {
  return FromOrderedBits(static_cast<uint32_t>(key >> 32));
}

YOKE_PORTABLE bool HasPenalties(const Sampling& sampling) {
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

// The logit of a token that is in the sequence, `generated` times after the prompt.
YOKE_PORTABLE float Penalise(const Sampling& sampling, float logit, int generated) {
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  if (generated == 0) return logit;
  return logit - sampling.presence_penalty -
         sampling.frequency_penalty * static_cast<float>(generated);
}

// The finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
YOKE_PORTABLE uint64_t MixBits(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

// The number in (0, 1] from which GumbelNoise is made.
YOKE_PORTABLE float UniformNoise(uint64_t seed, int position, int token) {
  constexpr uint64_t kStep = 0x9E3779B97F4A7C15U;
  const uint64_t counter = static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token);
  const uint64_t bits = MixBits(MixBits(seed + kStep) + counter * kStep);
  return (static_cast<float>(bits >> 16) + 0.5F) * 0x1p-48F;
}

// Standard Gumbel noise for drawing the token after `position`. The largest of logit plus noise is
// a draw from the softmax, so sampling needs no sort and no running state.
YOKE_PORTABLE float GumbelNoise(uint64_t seed, int position, int token) {
  // Winners have a tiny `uniform`, where floats are dense, so rare tokens keep their true odds.
  const float uniform = UniformNoise(seed, position, token);
  return -logf(-log1pf(-fminf(uniform, 0x1.fffffep-1F)));
}

// Null if the row at `position` has none.
YOKE_PORTABLE const uint32_t* MaskAt(const RowMasks& masks, int position, int vocabulary) {
  const int64_t index = position - masks.first;
  return index >= 0 && index < masks.count ? masks.words + index * ((vocabulary + 31) / 32)
                                           : nullptr;
}

YOKE_PORTABLE bool IsAllowed(const uint32_t* mask, int token) {
  return mask == nullptr || (mask[token / 32] >> token % 32 & 1) != 0;
}

}  // namespace yoke
