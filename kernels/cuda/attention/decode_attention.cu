// Decode attention with split-KV (flash-decoding), and with QK-norm, RoPE and the KV write fused
// in.
//
// A block takes one KV head with up to eight of its query heads, and a split of the context. Its
// warps take turns along that split, loading keys and values straight into MMA fragments. The new
// token is never read back from the cache: it joins when the warps' results are merged, so all
// loads can start before the QKV projection has finished.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/program/cuda_scratch.h"
#include "kernels/cuda/attention/kv_codes.cuh"
#include "kernels/cuda/attention/partial_head.cuh"
#include "kernels/cuda/tensor_cores.cuh"

namespace yoke::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kBlockHeads = 8;
constexpr int kStepTokens = 16;
constexpr int kRoundTokens = kWarps * kStepTokens;
// A context up to this long is not worth the merge that a split needs.
constexpr int kWholeTokens = 3 * kRoundTokens;
constexpr int kFewestSplits = 8;
static_assert(kWarps == kBlockHeads, "each warp also prepares and merges one head");

struct DecodeArgs {
  AttentionProblem problem;
  bool writes_cache;
  int head_tiles;         // Blocks for each KV head.
  int next_layer_rounds;  // Of the next layer's keys and values, to bring into the L2 cache.
  float* split_results;
  int32_t* split_counts;
  ByteRange next_weights;
};

// A lane's pieces of eight values from one token's key or value: `kStride` pieces apart, from
// `first` on.
template <int kHeadDim, KvType kType, int kStride>
class LanePieces {
 public:
  static constexpr int kCount = kHeadDim / 8 / kStride;

  YOKE_DEVICE void Request(PagedHead<kHeadDim, kType> head, int first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pieces_[i] = __ldcs(reinterpret_cast<const Piece*>(head.data) + i * kStride + first);
    }
    if constexpr (kType == KvType::kInt8)
      scales_ = __ldcs(reinterpret_cast<const Scales*>(head.scales));
  }

  YOKE_DEVICE uint4 Halves(int i, int first) const {
    if constexpr (kType == KvType::kF16) {
      return pieces_[i];
    } else {
      const uint32_t two = reinterpret_cast<const uint32_t*>(&scales_)[i * kStride / 8];
      const bool is_second = (i * kStride + first) / 4 % 2 != 0;
      return ExpandEight(pieces_[i], AsHalves(__byte_perm(two, 0, is_second ? 0x3232 : 0x1010)));
    }
  }

 private:
  using Piece = std::conditional_t<kType == KvType::kF16, uint4, uint2>;
  using Scales = std::conditional_t<kHeadDim == 2 * kKvGroupValues, uint32_t, uint2>;

  Piece pieces_[kCount];
  Scales scales_;
};

// A warp's walk over the cache, 16 tokens a step. Scores come out as (head g, tokens 2t and 2t +
// 1), which is also the B operand of values-transposed times weights-transposed.
template <int kHeadDim, KvType kType>
class WarpAttention {
 public:
  YOKE_DEVICE void RequestKeys(PagedHead<kHeadDim, kType> first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) keys_[i].Request(first.Later(8 * i + LaneRow()), LaneColumn());
  }

  YOKE_DEVICE void RequestValues(PagedHead<kHeadDim, kType> first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values_[i].Request(first.Later(i / 2 * 8 + 2 * LaneColumn() + i % 2), LaneRow());
    }
    constexpr int kBytes = kStepTokens * PagedHead<kHeadDim, kType>::kBytes;
    reads_.Add(Lane(), kWarp, {{first.NextTable(-1).data, kBytes}, {first.data, kBytes}});
  }

  // `query` is head g. The first `tokens` of the requested keys count.
  YOKE_DEVICE void Score(const half* query, int tokens, float scale) {
    reads_.Await();
    float scores[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < kKeyPieces; ++piece) {
      const uint4 q = reinterpret_cast<const uint4*>(query)[piece * 4 + LaneColumn()];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 k = keys_[i].Halves(piece, LaneColumn());
        Mma(scores[i], {q.x, 0, q.y, 0}, k.x, k.y);
        Mma(scores[i], {q.z, 0, q.w, 0}, k.z, k.w);
      }
    }
    float best = best_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float& score = scores[i / 2][i % 2];
      score = i / 2 * 8 + 2 * LaneColumn() + i % 2 < tokens ? score * scale : kNoScore;
      best = fmaxf(best, score);
    }
    best = MaxLanes<4>(best);
    decay_ = Exp2(best_ - best);
    best_ = best;
    total_ *= decay_;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      weights_[i] = PackHalves(Exp2(scores[i][0] - best), Exp2(scores[i][1] - best));
    }
    float unused = 0;
    AddRowSums({weights_[0], 0, weights_[1], 0}, total_, unused);
  }

  YOKE_DEVICE void AddValues() {
    const float decays[2] = {__shfl_sync(kAllLanes, decay_, 8 * LaneColumn()),
                             __shfl_sync(kAllLanes, decay_, 8 * LaneColumn() + 4)};
#pragma unroll
    for (int tile = 0; tile < 4 * kValuePieces; ++tile) {
      const auto word = [&](int token) {
        const uint4 v = values_[token].Halves(tile / 4, LaneRow());
        return tile % 4 < 2 ? (tile % 2 == 0 ? v.x : v.y) : (tile % 2 == 0 ? v.z : v.w);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[tile][i] *= decays[i % 2];
      Mma(sums_[tile],
          {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
           __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)},
          weights_[0], weights_[1]);
    }
  }

  // Stores a PartialHead for each head.
  YOKE_DEVICE void Write(float (*heads)[PartialHead<kHeadDim>::kFloats]) const {
#pragma unroll
    for (int tile = 0; tile < 4 * kValuePieces; tile += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float* sum = heads[2 * LaneColumn() + i] + tile / 4 * 64 + 8 * LaneRow() + tile % 4 * 2;
        *reinterpret_cast<float4*>(sum) = {sums_[tile][i], sums_[tile][i + 2], sums_[tile + 1][i],
                                           sums_[tile + 1][i + 2]};
      }
    }
    if (LaneColumn() == 0)
      *reinterpret_cast<float2*>(heads[LaneRow()] + kHeadDim) = {best_, total_};
  }

 private:
  // A lane's pieces of one token.
  static constexpr int kKeyPieces = kHeadDim / 32;
  static constexpr int kValuePieces = kHeadDim / 64;

  LanePieces<kHeadDim, kType, 4> keys_[2];
  LanePieces<kHeadDim, kType, 8> values_[4];
  float sums_[4 * kValuePieces][4] = {};
  uint32_t weights_[2];
  float best_ = kNoScore;
  float total_ = 0;
  float decay_;
  PacedReads reads_;  // Of keys and values alike.
};

// Whether this block is the last of `splits` to arrive, and so can read what all of them wrote.
YOKE_DEVICE bool ArrivesLast(int32_t* count, int splits) {
  __threadfence();
  __syncthreads();
  const bool last =
      threadIdx.x == 0 && atomicInc(reinterpret_cast<unsigned*>(count), splits - 1) == splits - 1;
  if (last) __threadfence();
  return __syncthreads_or(last);
}

template <int kHeadDim>
struct SharedHeads {
  __align__(16) half queries[kBlockHeads][kHeadDim + 32];
  // Each warp's, and then the new token's.
  __align__(16) float partials[kWarps + 1][kBlockHeads][PartialHead<kHeadDim>::kFloats];
};

// The grid is (KV heads * head tiles, splits, rows).
template <int kHeadDim, KvType kType>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    DecodeKernel(const __grid_constant__ DecodeArgs args) {
  using Partial = PartialHead<kHeadDim>;
  __shared__ SharedHeads<kHeadDim> shared;
  auto& queries = shared.queries;
  auto& partials = shared.partials;
  FetchArguments(args);
  const AttentionProblem& problem = args.problem;
  const Attention& attention = problem.attention;
  const int row = blockIdx.z;
  const int split = blockIdx.y;
  const int kv_head = blockIdx.x / args.head_tiles;
  const int tile = blockIdx.x % args.head_tiles;
  const HeadGroup group(attention, kv_head);
  const auto [slot, position] = problem.places[row];
  const int splits =
      position <= kWholeTokens ? 1 : min((position + kRoundTokens - 1) / kRoundTokens, gridDim.y);
  if (slot < 0 || split >= splits || tile * kBlockHeads >= group.count) {
    // The blocks that a short context leaves idle fetch the next kernel's weights.
    if (split >= splits && row == 0) {
      PrefetchToL2(((split - splits) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x,
                   (gridDim.y - splits) * gridDim.x * blockDim.x, args.next_weights);
    }
    if (split == 0) AwaitPrevious();
    return;
  }

  using Stored = PagedHead<kHeadDim, kType>;
  const PagedKeys<kHeadDim, kType> cache(problem.kv, slot, kv_head);
  const int stride = splits * kRoundTokens;
  int token = split * kRoundTokens + Warp() * kStepTokens;
  WarpAttention<kHeadDim, kType> walk;
  if (token < position) {
    walk.RequestKeys(cache.At(token));
    walk.RequestValues(cache.At(token).NextTable());
  }
  for (int ahead = token + stride; splits == 1 && ahead < min(position, kWholeTokens);
       ahead += stride) {
    const std::byte* line = cache.At(ahead).data + Lane() * kStepTokens * Stored::kBytes / kWarp;
    PrefetchToL2(line);
    PrefetchToL2(line + Stored::kTableBytes);
  }
  int next_page = cache.PageOf(min(token + stride, position));
  const Stored own_key = cache.At(position);
  const RowHeads<kHeadDim> heads(problem, row, position);
  const bool has_head = tile * kBlockHeads + Warp() < group.count;
  const int head = group.first + min(tile * kBlockHeads + Warp(), group.count - 1);
  const float scale = attention.scale * kLog2E;

  AwaitPrevious();
  AllowNext();
  auto query = heads.RawQuery(head);
  auto key = heads.RawKey(kv_head);
  Partial result = {.sum = heads.Value(kv_head)};
  query = heads.Query(query);
  key = heads.Key(key);
  query.Store(queries[Warp()]);
  if (split == 0) {
    if (args.writes_cache && tile == 0 && Warp() == 0) StoreKeyAndValue(key, result.sum, own_key);
    result.best = query.Dot(key) * scale;
    result.total = 1;
  } else {
    result = {};
  }
  result.Write(partials[kWarps][Warp()]);
  __syncthreads();

#pragma unroll 1
  for (; token < position; token += stride) {
    const Stored next = cache.In(next_page, token + stride);
    next_page = cache.PageOf(min(token + 2 * stride, position));
    walk.Score(queries[LaneRow()], position - token, scale);
    if (token + stride < position) walk.RequestKeys(next);
    walk.AddValues();
    if (token + stride < position) walk.RequestValues(next.NextTable());
  }
  walk.Write(partials[Warp()]);
  __syncthreads();
  result = Partial::template Merge<kWarps + 1>(partials[0][Warp()], kBlockHeads * Partial::kFloats);

  const int64_t row_head = int64_t{row} * attention.heads + head;
  if (splits > 1) {
    float* stored = args.split_results + row_head * kMaxKvSplits * Partial::kFloats;
    if (has_head) result.Send(stored + split * Partial::kFloats);
    if (!ArrivesLast(args.split_counts + row_head - Warp(), splits)) {
      // VRAM bandwidth is now idle until the experts are chosen, so prefetch the next layer's KV.
      const int ahead = split * kRoundTokens + Warp() * kStepTokens + Lane() / 2 * stride;
      if (Lane() / 2 < args.next_layer_rounds && ahead < position) {
        const Stored later = cache.At(ahead).NextTable(2 * attention.kv_heads + Lane() % 2);
        BulkPrefetchToL2(later.data, kStepTokens * Stored::kBytes);
        if (kType == KvType::kInt8)
          BulkPrefetchToL2(later.scales, kStepTokens * Stored::kGroups * 2);
      }
      return;
    }
    result = Partial::MergeSent(stored, splits);
  }
  if (has_head) result.Finish(static_cast<half*>(problem.out) + row_head * kHeadDim);
}

void Launch(Launcher& launcher, const AttentionProblem& problem, int rows, bool writes_cache,
            float* split_results, int32_t* split_counts) {
  const Attention& attention = problem.attention;
  const int head_tiles = DivideUp(std::min(attention.group_size, attention.heads), kBlockHeads);
  const int blocks = attention.kv_heads * head_tiles;
  const int multiprocessors = launcher.traits().multiprocessors;
  // One long context in a batch of short ones must still spread out. The merge takes 32 at a time.
  int splits = std::clamp(multiprocessors / (blocks * rows), kFewestSplits, kMaxKvSplits);
  if (splits > kWarp) splits -= splits % kWarp;
  // So many rounds for each multiprocessor fill a third of the L2 cache.
  const int rounds = problem.kv.type == KvType::kF16 ? 2 : 4;
  const int next_layer_rounds =
      problem.kv.has_next_layer
          ? std::min(rounds * multiprocessors / (blocks * splits * rows), rounds)
          : 0;
  // Blocks that start beside the previous kernel go wherever there is room first, and two on one
  // multiprocessor then take much longer. Half of its shared memory each keeps them apart.
  const bool keeps_apart =
      launcher.traits().overlaps_kernels() && blocks * splits * rows <= multiprocessors;
  WithKvShape(problem, [&](auto head_dim, auto type) {
    const std::span<const std::byte> next = launcher.TakeNextWeights();
    const int padding = launcher.traits().shared_bytes / 2 - int{sizeof(SharedHeads<head_dim()>)};
    launcher.Launch(DecodeKernel<head_dim(), type()>,
                    {dim3(blocks, splits, rows), kWarps * kWarp,
                     keeps_apart ? std::max(padding, 0) : 0, Cache::kSmallest},
                    {problem,
                     writes_cache,
                     head_tiles,
                     next_layer_rounds,
                     split_results,
                     split_counts,
                     {next.data(), launcher.traits().overlaps_kernels() ? 0 : std::ssize(next)}});
  });
}

}  // namespace

void DecodeAttention(Launcher& launcher, const AttentionProblem& problem, int rows,
                     float* split_results, int32_t* split_counts) {
  Launch(launcher, problem, rows, true, split_results, split_counts);
}

// The rows run side by side, and so share their keys in the L2 cache.
void VerifyAttention(Launcher& launcher, const AttentionProblem& problem, int rows,
                     float* split_results, int32_t* split_counts) {
  StoreHeads(launcher, problem, 0, rows);
  launcher.ForbidOverlap();  // The kernel reads earlier keys before it waits.
  Launch(launcher, problem, rows, false, split_results, split_counts);
}

}  // namespace yoke::cuda
