// One head's attention over a split of the context, and how such splits are merged.
#pragma once

#include "kernels/cuda/attention/attention_heads.cuh"

namespace yoke::cuda {

// The state of an online softmax, before the division: scores are in base 2, and `sum` and `total`
// are relative to `best`, the running maximum.
template <int kHeadDim>
struct PartialHead {
  using Head = WarpHead<kHeadDim>;
  static constexpr int kFloats = kHeadDim + 4;  // When stored: the sum, best, total.
  Head sum = {};
  float best = kNoScore;
  float total = 0;

  // Merges kCount heads that Write has stored `stride` floats apart.
  template <int kCount>
  static YOKE_DEVICE PartialHead Merge(const float* stored, int stride) {
    const auto pairs_of = [&](int i) {
      return reinterpret_cast<const float2*>(stored + i * stride);
    };
    const float2 own = pairs_of(min(Lane() % 16, kCount - 1))[kHeadDim / 2];
    PartialHead merged = {.best = MaxLanes<16>(own.x)};
    const float weight = Lane() % 16 < kCount ? Exp2(own.x - merged.best) : 0;
    merged.total = SumLanes<16>(own.y * weight);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Head sum;
#pragma unroll
      for (int j = 0; j < Head::kPairs; ++j) sum.pairs[j] = pairs_of(i)[j * kWarp + Lane()];
      merged.sum.Add(sum, __shfl_sync(kAllLanes, weight, i));
    }
    return merged;
  }

  // Between blocks a split's result is stored divided by its total, as float16, so that a warp has
  // registers to fetch 32 at once.
  using Packed = std::conditional_t<Head::kPairs == 1, uint32_t, uint2>;

  static YOKE_DEVICE uint32_t& SentPair(float* stored, int pair) {
    return reinterpret_cast<uint32_t*>(stored)[pair % kWarp * Head::kPairs + pair / kWarp];
  }
  // Its best and its total.
  static YOKE_DEVICE float2& SentWeight(float* stored) {
    return reinterpret_cast<float2*>(stored)[kHeadDim / 4];
  }

  YOKE_DEVICE void Send(float* stored) const {
    const float scale = total > 0 ? __fdividef(1, total) : 0;
    Packed packed;
#pragma unroll
    for (int i = 0; i < Head::kPairs; ++i) {
      reinterpret_cast<uint32_t*>(&packed)[i] =
          PackActivations(sum.pairs[i].x * scale, sum.pairs[i].y * scale);
    }
    reinterpret_cast<Packed*>(stored)[Lane()] = packed;
    if (Lane() == 0) SentWeight(stored) = {best, total};
  }

  static YOKE_DEVICE PartialHead MergeSent(const float* stored, int count) {
    PartialHead merged;
#pragma unroll 1
    for (int first = 0; first < count; first += kWarp) {
      const float* mine = stored + min(first + Lane(), count - 1) * kFloats;
      const float2 own = __ldcg(reinterpret_cast<const float2*>(mine) + kHeadDim / 4);
      Packed packed[kWarp];
#pragma unroll
      for (int i = 0; i < kWarp; ++i) {
        const auto* lanes = reinterpret_cast<const Packed*>(stored + (first + i) * kFloats);
        packed[i] = first + i < count ? __ldcg(lanes + Lane()) : Packed{};
      }
      const float best = fmaxf(merged.best, MaxLanes(own.x));
      const float decay = Exp2(merged.best - best);
      const float weight = first + Lane() < count ? Exp2(own.x - best) * own.y : 0;
      merged.best = best;
      merged.total = merged.total * decay + SumLanes(weight);
      merged.sum.Scale(decay);
#pragma unroll
      for (int i = 0; i < kWarp; ++i) {
        Head mean;
#pragma unroll
        for (int j = 0; j < Head::kPairs; ++j) {
          mean.pairs[j] = UnpackHalves(reinterpret_cast<const uint32_t*>(&packed[i])[j]);
        }
        merged.sum.Add(mean, __shfl_sync(kAllLanes, weight, i));
      }
    }
    return merged;
  }

  YOKE_DEVICE void Write(float* stored) const {
    auto* pairs = reinterpret_cast<float2*>(stored);
#pragma unroll
    for (int i = 0; i < Head::kPairs; ++i) pairs[i * kWarp + Lane()] = sum.pairs[i];
    if (Lane() == 0) pairs[kHeadDim / 2] = {best, total};
  }

  YOKE_DEVICE void Finish(half* out) {
    sum.Scale(__fdividef(1, total));
    sum.Store(out);
  }
};

}  // namespace yoke::cuda
