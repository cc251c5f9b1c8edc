// FlashAttention over whole pages, with the indexer's selection as a mask.
//
// Gathering reads a row's keys for its few heads alone, and is bound by the L2 cache. Here a block
// reads each page once for 64 query rows, which is quicker until the selection is a small part of
// the context. A query row is one token with one query head.
#include <algorithm>
#include <bit>

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention_tiles.cuh"
#include "kernels/cuda/attention/tiled_attention.h"

namespace yoke::cuda {
namespace {

constexpr int kBlockRows = kPrefillWarps * 16;
constexpr int kWidest = 256;
constexpr int kWordBits = 32;

constexpr int __host__ __device__ TileBytes(int head_dim) {
  return (kBlockRows + 2 * kPageTokens) * head_dim * int{sizeof(half)};
}

struct TiledArgs {
  SparseAttentionProblem attention;
  PrefillChunk prefill;
  int mask_words;  // For each token.
};

// For each of a block's tokens, a bit for each of the indexer's keys.
class SelectionMasks {
 public:
  // The whole block calls this, and a barrier must follow. `first` counts from the chunk's start.
  YOKE_DEVICE SelectionMasks(const TiledArgs& args, uint32_t* words, int first, int tokens)
      : words_(words), stride_(args.mask_words) {
    shift_ = __ffs(args.attention.selection.ratio) - 1;
    const TopKIndices& selection = args.attention.selection;
    const auto complete = [&](int i) {
      return (args.prefill.first.position + first + i + 1) >> shift_;
    };
    is_needed_ = selection.count > 0 && complete(tokens - 1) > selection.count;
    if (!is_needed_) return;
    for (int i = threadIdx.x; i < tokens * stride_; i += kPrefillThreads) {
      words[i] = complete(i / stride_) > selection.count ? 0 : ~0U;
    }
    __syncthreads();
#pragma unroll 1
    for (int token = Warp(); token < tokens; token += kPrefillWarps) {
      if (complete(token) <= selection.count) continue;
      const auto set = [&](uint32_t key) {
        atomicOr(words + token * stride_ + key / kWordBits, 1U << key % kWordBits);
      };
      const int32_t* keys =
          selection.keys + int64_t{args.prefill.first_row + first + token} * selection.count;
#pragma unroll 8
      for (int i = Lane(); i < selection.count; i += kWarp) set(keys[i]);
      if (Lane() == 0) set(complete(token));
    }
  }

  YOKE_DEVICE bool is_needed() const { return is_needed_; }
  YOKE_DEVICE int shift() const { return shift_; }

  // The bits from that of `position` on, for at least a page.
  YOKE_DEVICE uint32_t From(int token, uint32_t position) const {
    const uint32_t key = position >> shift_;
    return words_[token * stride_ + key / kWordBits] >> key % kWordBits;
  }

 private:
  const uint32_t* words_;
  int stride_;
  int shift_;
  bool is_needed_;
};

// The grid is (KV heads, tiles of query rows).
template <int kHeadDim, KvType kType>
__global__ void __launch_bounds__(kPrefillThreads, 2)
    AttendTile(const __grid_constant__ TiledArgs args) {
  using Heads = SharedHeads<kHeadDim>;
  AwaitPrevious();
  AllowNext();
  const SparseAttentionProblem& attention = args.attention;
  const PrefillChunk& prefill = args.prefill;
  const HeadGroup group(attention, blockIdx.x);
  // The last tiles have the most to do, so they start first.
  const int first_row = (gridDim.y - 1 - blockIdx.y) * kBlockRows;
  const int rows = min(kBlockRows, prefill.rows * group.count - first_row);
  if (rows <= 0) return;
  const auto token_of = [&](int row) { return (first_row + min(row, rows - 1)) / group.count; };
  const auto head_of = [&](int row) {
    return group.first + (first_row + min(row, rows - 1)) % group.count;
  };
  const auto query_of = [&](int row) {
    return RowOf(attention.queries, prefill.first_row + token_of(row)) +
           head_of(row) * attention.query_stride;
  };
  const Heads queries = {Shared<uint4>()};
  const Heads keys = queries.Next();
  const Heads values = keys.Next();
  const int first_token = token_of(0);
  const int first_position = prefill.first.position + first_token;
  const int last_position = prefill.first.position + token_of(rows - 1);

  KvLayer kv = attention.entries.kv;
  kv.base += blockIdx.x * PagedHead<kHeadDim, kType>::kTableBytes;
  const PagedKeys<kHeadDim, kType> cache(kv, prefill.first.slot, 0);
  auto page = cache.At(0);
  keys.RequestPage(page);
#pragma unroll 4
  for (int row = Warp(); row < kBlockRows; row += kPrefillWarps) {
    const auto* pairs = reinterpret_cast<const float2*>(query_of(row));
#pragma unroll
    for (int first = 0; first < kHeadDim / 2; first += kWarp) {
      const float2 pair = pairs[first + Lane()];
      reinterpret_cast<uint32_t*>(queries.At(row, (first + Lane()) / 4))[LaneColumn()] =
          PackActivations(pair.x, pair.y);
    }
  }
  const SelectionMasks masks(args, Shared<uint32_t>(TileBytes(kHeadDim)), first_token,
                             last_position - first_position + 1);
  // Of the lane's two rows.
  const int tokens[2] = {token_of(Warp() * 16 + LaneRow()), token_of(Warp() * 16 + LaneRow() + 8)};

  WarpQueries<kHeadDim, 1> warp;
  if (attention.sinks != nullptr)
    warp.AddSinks([&](int row) { return attention.sinks[head_of(row)] * kLog2E; });
#pragma unroll 1
  for (int position = 0; position <= last_position; position += kPageTokens) {
    const int next_page = cache.PageOf(min(position + kPageTokens, last_position));
    const auto value_page = page.NextTable(attention.kv_heads);
    keys.AwaitPage(page);
    // This cache may hold stale values that are not finite.
    values.RequestPage(value_page, last_position + 1 - position);
    warp.Score(queries, keys);
    values.AwaitPage(value_page);
    page = cache.In(next_page, 0);
    if (position + kPageTokens <= last_position) keys.RequestPage(page);
    if (position + kPageTokens - 1 > first_position) {
      warp.Mask([&](int row) { return prefill.first.position + token_of(row) - position; });
    }
    if (masks.is_needed()) {
      warp.Select({masks.From(tokens[0] - first_token, position),
                   masks.From(tokens[1] - first_token, position)},
                  masks.shift());
    }
    warp.OnlineSoftmax(attention.scale * kLog2E);
    warp.AddValues(values);
  }
  warp.Finish([&](int row) {
    float2* pairs = reinterpret_cast<float2*>(query_of(row)) + LaneColumn();
    return [pairs, exists = row < rows](int piece, float2 pair) {
      if (exists) pairs[4 * piece] = pair;
    };
  });
}

// The positions before this one are quicker here than by gathering.
int64_t EndOfGain(const DeviceTraits& traits, const TopKIndices& selection) {
  const int64_t selected = int64_t{selection.count} * selection.ratio;
  const bool fits_masks =
      std::has_single_bit(static_cast<unsigned>(selection.ratio)) && selection.ratio > 1;
  if (!fits_masks) return selected;
  return traits.has_wgmma ? 5 * selected : 5 * selected / 2;
}

template <int kHeadDim>
auto KernelFor(KvType type) {
  return type == KvType::kF16 ? AttendTile<kHeadDim, KvType::kF16>
                              : AttendTile<kHeadDim, KvType::kInt8>;
}

}  // namespace

int TiledAttention(Launcher& launcher, const SparseAttentionProblem& attention,
                   const PrefillChunk& prefill) {
  const KvEntries& entries = attention.entries;
  if (entries.slides() || entries.ratio != 1 || attention.keys_are_values ||
      entries.width > kWidest)
    return 0;
  TiledArgs args = {attention, prefill};
  int shared_bytes = TileBytes(entries.width);
  if (const TopKIndices& selection = attention.selection; selection.count > 0) {
    args.prefill.rows = static_cast<int>(std::clamp<int64_t>(
        EndOfGain(launcher.traits(), selection) - prefill.first.position, 0, prefill.rows));
    args.mask_words =
        (prefill.first.position + args.prefill.rows) / selection.ratio / kWordBits + 1;
    const int fewest_heads =
        std::min(HeadGroup(attention, 0).count, HeadGroup(attention, attention.kv_heads - 1).count);
    shared_bytes += ((kBlockRows - 1) / fewest_heads + 2) * args.mask_words * int{sizeof(uint32_t)};
  }
  if (args.prefill.rows == 0 || shared_bytes > launcher.traits().shared_bytes) return 0;
  const KvType type = entries.kv.type;
  const auto kernel = entries.width == kWidest ? KernelFor<kWidest>(type)
                      : entries.width == 128   ? KernelFor<128>(type)
                                               : KernelFor<64>(type);
  const int tiles =
      DivideUp(args.prefill.rows * std::min(attention.group_size, attention.heads), kBlockRows);
  launcher.Launch(kernel, {dim3(attention.kv_heads, tiles), kPrefillThreads, shared_bytes}, args);
  return args.prefill.rows;
}

}  // namespace yoke::cuda
