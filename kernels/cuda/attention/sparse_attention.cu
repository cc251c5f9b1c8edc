// Sparse attention: FlashAttention over a gathered list of keys, for a head_dim of up to 512.
//
// A block has some tiles of 16 queries that share one list of keys, which passes through shared
// memory 16 keys at a time. A warp takes a slice of the head_dim of one tile: it adds its part of
// the scores to the other slices', and keeps its own columns of the result.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/program/cuda_scratch.h"
#include "kernels/cuda/attention/attention_heads.cuh"
#include "kernels/cuda/attention/kv_codes.cuh"
#include "kernels/cuda/attention/sparse_attention.h"
#include "kernels/cuda/attention/tiled_attention.h"
#include "kernels/cuda/tensor_cores.cuh"

namespace yoke::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kTile = 16;  // Queries, and keys.
// Finding a key takes two dependent reads, so this many are found at once.
constexpr int kStretchKeys = 256;
constexpr int kStaticBytes = 1024;  // Of shared memory.
constexpr int kFewestSplitKeys = 2 * kTile;
constexpr int kPrefetchedTiles = 4;  // Of a split.
// A block that merges splits has a thread for each quad of its columns, in each of several teams.
constexpr int kMergeQuads = 16;
constexpr int kMergeTeams = 16;

struct GatherArgs {
  SparseAttentionProblem attention;
  BatchRow first;  // The launch takes the rows from this one up to `end_row`.
  int end_row;
  int block_rows;   // More than one only where each row's list starts with the one before.
  int head_blocks;  // For each KV head.
  int slices;
  int tiles;
  int stages;  // Two, if they fit.
  float* split_results;

  __host__ __device__ int row_pieces() const { return attention.entries.width / 8; }
  __host__ __device__ int tables() const { return attention.keys_are_values ? 1 : 2; }
  __host__ __device__ int stage_pieces() const { return tables() * kTile * row_pieces(); }
};

// Brings tiles of keys, and their values, into the stages of shared memory as float16.
class KeyStages {
 public:
  YOKE_DEVICE KeyStages(const GatherArgs& args, const StoredVector* found)
      : args_(args),
        found_(found),
        sixteens_(args.attention.entries.width / 16),
        value_offset_bytes_(args.attention.value_offset_bytes()) {}

  YOKE_DEVICE uint4* Keys(int tile) const {
    return Shared<uint4>() + (tile & (args_.stages - 1)) * args_.stage_pieces();
  }
  YOKE_DEVICE uint4* Values(int tile) const {
    return Keys(tile) + (args_.tables() - 1) * kTile * args_.row_pieces();
  }

  YOKE_DEVICE void Request(int tile) {
    ForEachSixteen(tile, [&](const StoredVector& vector, auto piece, int i) {
      const auto* pieces = reinterpret_cast<const uint4*>(vector.values);
      if (vector.form == StoredVector::Form::kHalves) {
        CopyAsync(piece(i), pieces + i);
        CopyAsync(piece(sixteens_ + i), pieces + sixteens_ + i);
      } else if (vector.form == StoredVector::Form::kCodes) {
        CodesOf(vector, piece, i).Request(pieces + i);
      } else {
        float4 quads[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          quads[j] = reinterpret_cast<const float4*>(pieces)[j * sixteens_ + i];
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int quad = j * sixteens_ + i;
          reinterpret_cast<uint2*>(piece(quad / 2))[quad % 2] = PackActivations(quads[j]);
        }
      }
    });
    if (threadIdx.x >= args_.tables() * kTile) return;
    const KvEntries& entries = args_.attention.entries;
    reads_.Add(0, 1,
               {{VectorOf(tile, threadIdx.x).values, KvBytes(entries.kv.type, 1, entries.width)}});
  }

  // Brings the first tiles into the L2 cache, whether or not they have been written yet.
  YOKE_DEVICE void Prefetch(int tiles) const {
    const KvEntries& entries = args_.attention.entries;
    const int bytes = entries.width * (entries.kv.type == KvType::kInt8 ? 1 : 2);
    const int rows = args_.tables() * kTile;
#pragma unroll 1
    for (int i = threadIdx.x; i < tiles * rows; i += blockDim.x) {
      const std::byte* vector = VectorOf(i / rows, i % rows).values;
#pragma unroll 1
      for (int byte = 0; byte < bytes; byte += kLineBytes) PrefetchToL2(vector + byte);
    }
  }

  // A barrier for the whole block.
  YOKE_DEVICE void Await(int tile) const {
    reads_.Await();
    AwaitOwnCopies();
    if (args_.attention.entries.kv.type == KvType::kInt8) {
      ForEachSixteen(tile, [&](const StoredVector& vector, auto piece, int i) {
        if (vector.form == StoredVector::Form::kCodes) CodesOf(vector, piece, i).Expand();
      });
    }
    __syncthreads();
  }

 private:
  template <typename Piece>
  static YOKE_DEVICE SixteenCodes CodesOf(const StoredVector& vector, Piece piece, int i) {
    return {piece(2 * i), piece(2 * i + 1), vector.scales + i / 2};
  }

  // The tile's keys, and then its values.
  YOKE_DEVICE StoredVector VectorOf(int tile, int row) const {
    return found_[tile * kTile + row % kTile].After(row < kTile ? 0 : value_offset_bytes_);
  }

  // visit(vector, piece, i) gets piece(n), the place of the vector's n-th piece in its stage.
  template <typename Visit>
  YOKE_DEVICE void ForEachSixteen(int tile, Visit visit) const {
    const int shift = __ffs(sixteens_) - 1;
#pragma unroll 1
    for (int row = threadIdx.x >> shift; row < args_.tables() * kTile; row += blockDim.x >> shift) {
      uint4* first = Keys(tile) + row * args_.row_pieces();
      visit(
          VectorOf(tile, row), [=](int n) { return first + Swizzled(row, n); },
          threadIdx.x & (sixteens_ - 1));
    }
  }

  const GatherArgs& args_;
  const StoredVector* found_;
  const int sixteens_;  // In a key.
  const int64_t value_offset_bytes_;
  PacedReads reads_;
};

// One of a lane's two queries.
struct Query {
  bool exists;
  int row;
  int head;
  int keys;  // In its list.
  float best = kNoScore;
  float total = 0;
};

YOKE_DEVICE Query FindQuery(const GatherArgs& args, int index) {
  const SparseAttentionProblem& attention = args.attention;
  const HeadGroup group(attention, blockIdx.y / args.head_blocks);
  const int row_heads = min(attention.group_size, attention.heads);
  index += blockIdx.y % args.head_blocks * args.tiles * kTile;
  const int first_row = args.first.index + blockIdx.x * args.block_rows;
  const int last_row = min(first_row + args.block_rows, args.end_row) - 1;
  const int row = first_row + index / row_heads;
  Query query = {row <= last_row && index % row_heads < group.count, min(row, last_row),
                 group.first + min(index % row_heads, group.count - 1)};
  query.keys = KeyList(attention, {query.row, args.first.rows, args.first.places}).size();
  if (attention.sinks != nullptr && blockIdx.z == 0) {
    query.best = attention.sinks[query.head] * kLog2E;
    query.total = 1;
  }
  return query;
}

YOKE_DEVICE float* HeadOf(const SparseAttentionProblem& attention, int row, int head) {
  return RowOf(attention.queries, row) + head * attention.query_stride;
}

// A result before the division, then its best score and its total weight.
YOKE_DEVICE float* SplitResult(const GatherArgs& args, int row, int head, int split, int splits) {
  const int index = ((row - args.first.index) * args.attention.heads + head) * splits + split;
  return args.split_results + int64_t{index} * (args.attention.entries.width + 4);
}

template <int kSlice>
class WarpSlice {
 public:
  YOKE_DEVICE explicit WarpSlice(const GatherArgs& args)
      : args_(args), first_column_(Warp() % args.slices * kSlice) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      queries_[i] = FindQuery(args, Warp() / args.slices * kTile + 8 * i + LaneRow());
      const float2* pairs = PairsOf(HeadOf(args.attention, queries_[i].row, queries_[i].head));
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const float2 pair = queries_[i].exists ? pairs[4 * piece] : float2{};
        operands_[piece / 2][piece % 2 * 2 + i] = PackActivations(pair.x, pair.y);
      }
    }
  }

  // Every warp of the block calls this. `first` is the place of the tile's keys in the list.
  YOKE_DEVICE void Attend(const uint4* keys, const uint4* values, int first) {
    float scores[2][4] = {};
    keys += (Lane() / 16 * 8 + Lane() % 8) * args_.row_pieces() + first_column_ / 8;
#pragma unroll
    for (int step = 0; step < kPieces / 2; ++step) {
      uint32_t k[4];
      LoadTiles(k, keys + Swizzled(Lane(), 2 * step + Lane() / 8 % 2));
      Mma(scores[0], operands_[step], k[0], k[1]);
      Mma(scores[1], operands_[step], k[2], k[3]);
    }
    if (args_.slices > 1) AddOtherSlices(scores);
    uint32_t weights[4];
    OnlineSoftmax(scores, first, weights);
    values += Lane() % 16 * args_.row_pieces() + first_column_ / 8;
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += 2) {
      uint32_t v[4];
      LoadTransposedTiles(v, values + Swizzled(Lane(), piece + Lane() / 16));
      Mma(sums_[piece], weights, v[0], v[1]);
      Mma(sums_[piece + 1], weights, v[2], v[3]);
    }
  }

  YOKE_DEVICE void Finish() const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Query& query = queries_[i];
      if (!query.exists) continue;
      const bool is_whole = gridDim.z == 1;
      float* out = is_whole ? HeadOf(args_.attention, query.row, query.head)
                            : SplitResult(args_, query.row, query.head, blockIdx.z, gridDim.z);
      const float scale = is_whole ? 1 / query.total : 1;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        PairsOf(out)[4 * piece] = {sums_[piece][2 * i] * scale, sums_[piece][2 * i + 1] * scale};
      }
      if (is_whole || first_column_ > 0 || LaneColumn() > 0) continue;
      *reinterpret_cast<float2*>(out + args_.attention.entries.width) = {query.best, query.total};
    }
  }

 private:
  static constexpr int kPieces = kSlice / 8;

  YOKE_DEVICE float2* PairsOf(float* head) const {
    return reinterpret_cast<float2*>(head + first_column_) + LaneColumn();
  }

  YOKE_DEVICE void AddOtherSlices(float (&scores)[2][4]) const {
    float4* parts = Shared<float4>() + args_.stages * args_.stage_pieces() + Lane();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      parts[(2 * Warp() + i) * kWarp] = {scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    }
    __syncthreads();
    const int first_warp = Warp() - first_column_ / kSlice;
    float4 sums[2] = {};
#pragma unroll 2
    for (int warp = first_warp; warp < first_warp + args_.slices; ++warp) {
      sums[0] = sums[0] + parts[2 * warp * kWarp];
      sums[1] = sums[1] + parts[(2 * warp + 1) * kWarp];
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scores[i][0] = sums[i].x, scores[i][1] = sums[i].y;
      scores[i][2] = sums[i].z, scores[i][3] = sums[i].w;
    }
  }

  YOKE_DEVICE void OnlineSoftmax(const float (&scores)[2][4], int first, uint32_t (&weights)[4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Query& query = queries_[i];
      float own[4];
      float best = kNoScore;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const bool is_visible = first + j / 2 * 8 + 2 * LaneColumn() + j % 2 < query.keys;
        own[j] =
            is_visible ? scores[j / 2][2 * i + j % 2] * (args_.attention.scale * kLog2E) : kNoScore;
        best = fmaxf(best, own[j]);
      }
      best = fmaxf(MaxLanes<4>(best), query.best);
      // The sums are rescaled only when a weight would pass 2^8.
      if (__any_sync(kAllLanes, best > query.best + 8)) {
        const float decay = Exp2(query.best - best);
        query.best = best;
        query.total *= decay;
#pragma unroll
        for (auto& sums : sums_) sums[2 * i] *= decay, sums[2 * i + 1] *= decay;
      }
#pragma unroll
      for (float& score : own) score = Exp2(score - query.best);
      weights[i] = PackHalves(own[0], own[1]);
      weights[2 + i] = PackHalves(own[2], own[3]);
    }
    AddRowSums(weights, queries_[0].total, queries_[1].total);
  }

  const GatherArgs& args_;
  const int first_column_;
  Query queries_[2];
  uint32_t operands_[kPieces / 2][4];
  float sums_[kPieces][4] = {};
};

YOKE_DEVICE int SplitKeys(int keys, int splits) {
  return max(((keys + splits - 1) / splits + kTile - 1) / kTile * kTile, kFewestSplitKeys);
}

// The grid is (blocks of rows, KV heads * head blocks, splits).
template <int kSlice>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    Gather(const __grid_constant__ GatherArgs args) {
  FetchArguments(args);
  const BatchRow last = {
      min(args.first.index + static_cast<int>(blockIdx.x + 1) * args.block_rows, args.end_row) - 1,
      args.first.rows, args.first.places};
  if (last.place().slot < 0) return AwaitPrevious();
  const KeyList list(args.attention, last);
  const int begin = blockIdx.z * SplitKeys(list.size(), gridDim.z);
  const int end = min(begin + SplitKeys(list.size(), gridDim.z), list.size());
  if (begin >= end) {
    if (blockIdx.z == 0) AwaitPrevious();
    return;
  }

  auto* found = reinterpret_cast<StoredVector*>(Shared<uint4>() +
                                                args.stages * args.stage_pieces() + 2 * blockDim.x);
  KeyStages stages(args, found);
  const auto count_tiles = [&](int first) {
    return (min(kStretchKeys, end - first) + kTile - 1) / kTile;
  };
  // Ends with a barrier.
  const auto find = [&](int first) {
    for (int i = threadIdx.x; i < count_tiles(first) * kTile; i += blockDim.x) {
      found[i] = list.At(min(first + i, end - 1), blockIdx.y / args.head_blocks);
    }
    __syncthreads();
  };
  // Unless the indexer selects them, the keys' places are known before the previous kernel ends.
  if (list.is_selected()) AwaitPrevious();
  find(begin);
  if (gridDim.z > 1) stages.Prefetch(min(count_tiles(begin), kPrefetchedTiles));
  AwaitPrevious();
  AllowNext();
  stages.Request(0);
  WarpSlice<kSlice> warp(args);
#pragma unroll 1
  for (int first = begin; first < end; first += kStretchKeys) {
    if (first > begin) {
      find(first);
      stages.Request(0);
    }
    const int tiles = count_tiles(first);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      stages.Await(tile);
      if (args.stages > 1 && tile + 1 < tiles) stages.Request(tile + 1);
      warp.Attend(stages.Keys(tile), stages.Values(tile), first + tile * kTile);
      if (args.stages > 1 || tile + 1 == tiles) continue;
      __syncthreads();
      stages.Request(tile + 1);
    }
  }
  warp.Finish();
}

struct MergeArgs {
  GatherArgs gather;
  int splits;
};

// Four columns of an online softmax's state.
struct PartialQuad {
  float4 sum;
  float best = kNoScore;
  float total;

  template <int kCount>
  static YOKE_DEVICE PartialQuad Merge(const PartialQuad (&parts)[kCount]) {
    PartialQuad merged = {};
#pragma unroll
    for (const PartialQuad& part : parts) merged.best = fmaxf(merged.best, part.best);
#pragma unroll
    for (const PartialQuad& part : parts) {
      const float factor = Exp2(part.best - merged.best);
      merged.sum = merged.sum + part.sum * factor;
      merged.total += part.total * factor;
    }
    return merged;
  }
};

// The grid is (rows, heads, blocks of columns). All of a thread's loads are in flight at once.
__global__ void __launch_bounds__(kMergeTeams* kMergeQuads)
    MergeSplits(const __grid_constant__ MergeArgs args) {
  __shared__ float4 sums[kMergeTeams][kMergeQuads];
  __shared__ float2 weights[kMergeTeams];
  FetchArguments(args);
  const GatherArgs& gather = args.gather;
  const BatchRow row = {gather.first.index + static_cast<int>(blockIdx.x), gather.first.rows,
                        gather.first.places};
  if (row.place().slot < 0) return AwaitPrevious();
  const int keys = KeyList(gather.attention, row).size();
  const int used = (keys - 1) / SplitKeys(keys, args.splits) + 1;
  const int team = threadIdx.x / kMergeQuads;
  const int column = 4 * (blockIdx.z * kMergeQuads + threadIdx.x % kMergeQuads);
  AwaitPrevious();
  AllowNext();

  PartialQuad splits[kGatherSplits / kMergeTeams] = {};
#pragma unroll
  for (int split = team; PartialQuad & part : splits) {
    if (split < used) {
      const float* result = SplitResult(gather, row.index, blockIdx.y, split, args.splits);
      const float2 weight =
          *reinterpret_cast<const float2*>(result + gather.attention.entries.width);
      part = {*reinterpret_cast<const float4*>(result + column), weight.x, weight.y};
    }
    split += kMergeTeams;
  }
  const PartialQuad own = PartialQuad::Merge(splits);
  sums[team][threadIdx.x % kMergeQuads] = own.sum;
  if (threadIdx.x % kMergeQuads == 0) weights[team] = {own.best, own.total};
  __syncthreads();
  if (team > 0) return;
  PartialQuad teams[kMergeTeams];
#pragma unroll
  for (int i = 0; i < kMergeTeams; ++i)
    teams[i] = {sums[i][threadIdx.x], weights[i].x, weights[i].y};
  const PartialQuad all = PartialQuad::Merge(teams);
  auto* out = reinterpret_cast<float2*>(HeadOf(gather.attention, row.index, blockIdx.y) + column);
  const float4 mean = all.sum * (1 / all.total);
  out[0] = {mean.x, mean.y};
  out[1] = {mean.z, mean.w};
}

void LaunchGather(Launcher& launcher, GatherArgs args, int first_row, int rows, bool shares_lists) {
  const SparseAttentionProblem& attention = args.attention;
  const int width = attention.entries.width;
  const int row_heads = std::min(attention.group_size, attention.heads);
  const int splits = shares_lists ? 1 : std::max(kGatherSplits / rows, 1);
  // A split is short, so more warps are worth more than fewer additions among them.
  const bool has_idle_warps = splits > 1 && width / 64 * DivideUp(row_heads, kTile) <= kMostWarps;
  const int slice = has_idle_warps ? 64 : std::min(width, 128);
  args.first.index = first_row;
  args.end_row = first_row + rows;
  args.slices = width / slice;
  args.tiles =
      std::min(kMostWarps / args.slices, DivideUp(row_heads * (shares_lists ? rows : 1), kTile));
  args.block_rows = shares_lists ? std::max(args.tiles * kTile / row_heads, 1) : 1;
  args.head_blocks = DivideUp(row_heads, args.tiles * kTile);
  const int threads = args.tiles * args.slices * kWarp;
  const int stage_bytes = args.stage_pieces() * int{sizeof(uint4)};
  const int other_bytes =
      2 * threads * int{sizeof(uint4)} + kStretchKeys * int{sizeof(StoredVector)};
  args.stages =
      2 * stage_bytes + other_bytes + kStaticBytes <= launcher.traits().shared_bytes ? 2 : 1;
  const int shared_bytes = args.stages * stage_bytes + other_bytes;
  launcher.Launch(
      slice == 128 ? Gather<128> : Gather<64>,
      {dim3(DivideUp(rows, args.block_rows), attention.kv_heads * args.head_blocks, splits),
       threads, shared_bytes, Cache::kSmallest},
      args);
  if (splits == 1) return;
  launcher.Launch(MergeSplits,
                  {dim3(rows, attention.heads, width / 4 / kMergeQuads), kMergeTeams * kMergeQuads,
                   0, Cache::kSmallest},
                  {args, splits});
}

}  // namespace

void SparseAttention(Launcher& launcher, const Batch& batch,
                     const SparseAttentionProblem& attention, float* split_results) {
  const GatherArgs args = {.attention = attention,
                           .first = {0, batch.rows, batch.places},
                           .split_results = split_results};
  // A short chunk after a long context needs splits more than it needs to share its keys.
  constexpr int kMostSplitRows = kGatherSplits / 4;
  static_assert(kMaxVerifyRows <= kMostSplitRows);
  const bool is_dense =
      attention.selection.count == 0 && attention.window.length == 0 && !attention.entries.slides();
  int done = 0;  // Rows between the long chunks are gathered together.
  const auto gather_until = [&](int end) {
    if (end > done) LaunchGather(launcher, args, done, end - done, false);
  };
  for (const PrefillChunk& prefill : batch.prefills) {
    if (prefill.rows <= kMostSplitRows) continue;
    int taken = TiledAttention(launcher, attention, prefill);
    if (taken == 0 && is_dense) {
      LaunchGather(launcher, args, prefill.first_row, prefill.rows, true);
      taken = prefill.rows;
    }
    if (taken == 0) continue;
    gather_until(prefill.first_row);
    done = prefill.first_row + taken;
  }
  gather_until(batch.rows);
}

}  // namespace yoke::cuda
