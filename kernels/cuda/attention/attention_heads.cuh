// What decode and prefill attention do to one head: QK-norm, RoPE and the KV cache's addressing.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/primitives.cuh"
#include "kernels/kv_codes.h"
#include "kernels/sparse_attention.h"

namespace yoke::cuda {

// Below any score, and finite, so that the difference of two is never NaN.
inline constexpr float kNoScore = -1e30F;

// A key or a value in a page. Those of the page's later tokens follow it.
template <int kHeadDim, KvType kType>
struct PagedHead {
  static constexpr int kBytes = kType == KvType::kF16 ? 2 * kHeadDim : kHeadDim;
  static constexpr int kGroups = kHeadDim / kKvGroupValues;
  static constexpr int kTableBytes = KvBytes(kType, kPageTokens, kHeadDim);

  std::byte* data;
  uint16_t* scales;  // Only in 8 bits.

  YOKE_DEVICE PagedHead Later(int tokens) const {
    return {data + tokens * kBytes, scales + tokens * kGroups};
  }
  // A key's value is in the next table.
  YOKE_DEVICE PagedHead NextTable(int tables = 1) const {
    return {data + tables * kTableBytes, scales + tables * kTableBytes / 2};
  }
};

// One sequence's keys of one KV head.
template <int kHeadDim, KvType kType>
class PagedKeys {
 public:
  using Head = PagedHead<kHeadDim, kType>;

  YOKE_DEVICE PagedKeys(const KvLayer& kv, int slot, int kv_head)
      : base_(kv.base + kv_head * 2 * Head::kTableBytes),
        page_stride_bytes_(kv.page_stride_bytes),
        pages_(kv.page_table + int64_t{slot} * kv.slot_stride) {}

  YOKE_DEVICE int PageOf(uint32_t position) const { return pages_[position / kPageTokens]; }
  YOKE_DEVICE Head In(int page, uint32_t position) const {
    std::byte* table = base_ + page * page_stride_bytes_;
    return Head{table, reinterpret_cast<uint16_t*>(table + kPageTokens * kHeadDim)}.Later(
        position % kPageTokens);
  }
  YOKE_DEVICE Head At(int position) const { return In(PageOf(position), position); }

 private:
  std::byte* base_;
  int64_t page_stride_bytes_;
  const int32_t* pages_;
};

// A head spread over a warp: a lane has pairs Lane(), Lane() + 32 and so on.
template <int kHeadDim>
struct WarpHead {
  static constexpr int kPairs = kHeadDim / 2 / kWarp;
  float2 pairs[kPairs];

  static YOKE_DEVICE WarpHead Load(const float* head, RopePairs order) {
    WarpHead result = {};
#pragma unroll
    for (int i = 0; i < kPairs && head != nullptr; ++i) {
      const int pair = i * kWarp + Lane();
      const bool halves = order == RopePairs::kHalves;
      result.pairs[i] = {head[halves ? pair : 2 * pair],
                         head[halves ? pair + kHeadDim / 2 : 2 * pair + 1]};
    }
    return result;
  }

  // The cosine and sine of each pair's angle.
  static YOKE_DEVICE WarpHead Angles(const Attention& attention, int position) {
    WarpHead result;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float angle =
          __fmul_rn(static_cast<float>(position), attention.frequencies[i * kWarp + Lane()]);
      // The hardware's sine is accurate only near zero. 2 pi comes off in two parts.
      const float turns = rintf(angle * 0.159154943F);
      const float reduced = fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle));
      result.pairs[i] = {__cosf(reduced), __sinf(reduced)};
    }
    return result;
  }

  YOKE_DEVICE float Dot(const WarpHead& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      sum += pairs[i].x * other.pairs[i].x + pairs[i].y * other.pairs[i].y;
    }
    return SumLanes(sum);
  }

  YOKE_DEVICE void Scale(float factor) {
#pragma unroll
    for (float2& pair : pairs) pair = {pair.x * factor, pair.y * factor};
  }

  YOKE_DEVICE void Add(const WarpHead& other, float weight) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = {pairs[i].x + other.pairs[i].x * weight, pairs[i].y + other.pairs[i].y * weight};
    }
  }

  YOKE_DEVICE void Normalise(const WarpHead& weights, float epsilon) {
    const float scale = rsqrtf(Dot(*this) / kHeadDim + epsilon);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs[i] = {pairs[i].x * scale * weights.pairs[i].x, pairs[i].y * scale * weights.pairs[i].y};
    }
  }

  YOKE_DEVICE void Rotate(const WarpHead& angles) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const auto [x, y] = pairs[i];
      const auto [cosine, sine] = angles.pairs[i];
      pairs[i] = {x * cosine - y * sine, x * sine + y * cosine};
    }
  }

  YOKE_DEVICE void Store(half* head) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      reinterpret_cast<uint32_t*>(head)[i * kWarp + Lane()] =
          PackActivations(pairs[i].x, pairs[i].y);
    }
  }

  YOKE_DEVICE void Store(PagedHead<kHeadDim, KvType::kF16> head) const {
    Store(reinterpret_cast<half*>(head.data));
  }

  YOKE_DEVICE void Store(PagedHead<kHeadDim, KvType::kInt8> head) const {
    constexpr int kGroupLanes = kKvGroupValues / 2;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const auto [x, y] = pairs[i];
      const KvCoder coder(MaxLanes<kGroupLanes>(max(MagnitudeBits(x), MagnitudeBits(y))));
      const int pair = i * kWarp + Lane();
      reinterpret_cast<char2*>(head.data)[pair] = {coder.Code(x), coder.Code(y)};
      if (pair % kGroupLanes == 0) head.scales[pair / kGroupLanes] = coder.scale();
    }
  }
};

// The kernels mask a page's stale keys, but only multiply its stale values by zero, so the cache
// must hold no value that is not finite. The key takes such a value's NaN, for those who see it.
template <int kHeadDim, KvType kType>
YOKE_DEVICE void StoreKeyAndValue(WarpHead<kHeadDim> key, const WarpHead<kHeadDim>& value,
                                  PagedHead<kHeadDim, kType> place) {
  bool is_finite = true;
#pragma unroll
  for (const float2 pair : value.pairs) is_finite &= isfinite(pair.x) && isfinite(pair.y);
  if (!is_finite) key.Scale(NAN);
  key.Store(place);
  (is_finite ? value : WarpHead<kHeadDim>{}).Store(place.NextTable());
}

// Reads one row's heads from the projection's output, ready for attention.
template <int kHeadDim>
class RowHeads {
 public:
  using Head = WarpHead<kHeadDim>;

  // Reads nothing that the projection writes.
  YOKE_DEVICE RowHeads(const AttentionProblem& problem, int row, int position)
      : attention_(problem.attention),
        row_(problem.qkv.data + int64_t{row} * problem.qkv.width),
        angles_(Head::Angles(attention_, position)),
        query_norm_(Head::Load(attention_.query_norm, attention_.pairs)),
        key_norm_(Head::Load(attention_.key_norm, attention_.pairs)) {}

  YOKE_DEVICE Head RawQuery(int head) const {
    return Head::Load(row_ + head * kHeadDim, attention_.pairs);
  }
  YOKE_DEVICE Head RawKey(int kv_head) const { return RawQuery(attention_.heads + kv_head); }
  YOKE_DEVICE Head Value(int kv_head) const {
    return Head::Load(row_ + (attention_.heads + attention_.kv_heads + kv_head) * kHeadDim,
                      RopePairs::kAdjacent);
  }

  YOKE_DEVICE Head Query(Head raw) const {
    if (attention_.query_norm != nullptr) raw.Normalise(query_norm_, attention_.epsilon);
    raw.Rotate(angles_);
    return raw;
  }

  YOKE_DEVICE Head Key(Head raw) const {
    if (attention_.key_norm != nullptr) raw.Normalise(key_norm_, attention_.epsilon);
    raw.Rotate(angles_);
    return raw;
  }

 private:
  const Attention& attention_;
  const float* row_;
  Head angles_, query_norm_, key_norm_;
};

// Returns f(std::integral_constant<int, head_dim>).
template <typename F>
void WithHeadDim(int head_dim, F f) {
  static_assert(std::size(kHeadDims) == 2);
  head_dim == kHeadDims[0] ? f(std::integral_constant<int, kHeadDims[0]>())
                           : f(std::integral_constant<int, kHeadDims[1]>());
}

// Likewise f(head_dim, type), for the problem's cache.
template <typename F>
void WithKvShape(const AttentionProblem& problem, F f) {
  WithHeadDim(problem.attention.head_dim, [&](auto head_dim) {
    problem.kv.type == KvType::kF16 ? f(head_dim, std::integral_constant<KvType, KvType::kF16>())
                                    : f(head_dim, std::integral_constant<KvType, KvType::kInt8>());
  });
}

}  // namespace yoke::cuda
