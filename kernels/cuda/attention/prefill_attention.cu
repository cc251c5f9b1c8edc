// Causal FlashAttention for prefill chunks. A first kernel applies QK-norm and RoPE: keys and
// values go to the cache, and queries to the output, where the results then replace them.
//
// A query row is one token with one query head. A block takes consecutive query rows of one KV
// head, so that a page of keys and values is read once for the whole GQA group. Where that gives
// too few blocks, the context is split among more (split-KV), and a third kernel merges them.
#include <algorithm>
#include <vector>

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention_tiles.cuh"
#include "kernels/cuda/attention/widened_pages.cuh"

namespace yoke::cuda {
namespace {

constexpr int kLaunchPrefills = 16;
// The fewest pages that are worth a split of their own.
constexpr int kSplitPages = 4;
// With this many query rows, 8-bit pages are dequantised once, and not again by every block.
constexpr int kWideningRows = 512;

struct PrepareArgs {
  AttentionProblem problem;
  int first_row;
};

template <int kHeadDim, KvType kType>
__global__ void __launch_bounds__(kPrefillThreads)
    PrepareHeads(const __grid_constant__ PrepareArgs args) {
  const AttentionProblem& problem = args.problem;
  const int row = args.first_row + blockIdx.x;
  const auto [slot, position] = problem.places[row];
  const RowHeads<kHeadDim> heads(problem, row, position);
  AwaitPrevious();
  AllowNext();
  if (slot < 0) return;
  constexpr int kBatch = 4;  // Loads in flight.
  const int count = problem.attention.heads;
  half* queries = static_cast<half*>(problem.out) + int64_t{row} * count * kHeadDim;
  for (int first = Warp() * kBatch; first < count; first += kPrefillWarps * kBatch) {
    WarpHead<kHeadDim> raw[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) raw[i] = heads.RawQuery(min(first + i, count - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) heads.Query(raw[i]).Store(queries + (first + i) * kHeadDim);
    }
  }
  for (int kv_head = Warp(); kv_head < problem.attention.kv_heads; kv_head += kPrefillWarps) {
    const PagedKeys<kHeadDim, kType> cache(problem.kv, slot, kv_head);
    const WarpHead<kHeadDim> value = heads.Value(kv_head);
    StoreKeyAndValue(heads.Key(heads.RawKey(kv_head)), value, cache.At(position));
  }
}

struct PrefillArgs {
  AttentionProblem problem;
  PrefillChunk prefills[kLaunchPrefills];
  int splits;
  float*
      partials;  // [rows from the first chunk's on][heads][splits], as PartialHead::Send has them.

  template <int kHeadDim>
  YOKE_DEVICE float* PartialsOf(int64_t row_head) const {
    const int64_t first = int64_t{prefills[0].first_row} * problem.attention.heads;
    return partials + (row_head - first) * splits * PartialHead<kHeadDim>::kFloats;
  }
};

// The grid is (KV heads * splits, tiles of query rows, chunks). Only single tiles have splits.
template <int kHeadDim, KvType kType, int kTiles>
__global__ void __launch_bounds__(kPrefillThreads, 2)
    PrefillKernel(const __grid_constant__ PrefillArgs args) {
  using Heads = SharedHeads<kHeadDim>;
  constexpr int kBlockRows = kPrefillWarps * kTiles * 16;
  AwaitPrevious();
  AllowNext();
  const AttentionProblem& problem = args.problem;
  const PrefillChunk prefill = args.prefills[blockIdx.z];
  const int splits = kTiles == 1 ? args.splits : 1;
  const int kv_head = blockIdx.x / splits;
  const int split = blockIdx.x % splits;
  const HeadGroup group(problem.attention, kv_head);
  // The last tiles have the most to do, so they start first.
  const int first_row = (gridDim.y - 1 - blockIdx.y) * kBlockRows;
  const int rows = min(kBlockRows, prefill.rows * group.count - first_row);
  if (rows <= 0) return;
  const Heads queries = {Shared<uint4>()};
  const Heads keys = queries.Next(kTiles);
  const Heads values = keys.Next();
  const auto token_of = [&](int row) { return (first_row + min(row, rows - 1)) / group.count; };
  const auto row_head_of = [&](int row) {
    const int token = token_of(row);
    const int head = group.first + first_row + min(row, rows - 1) - token * group.count;
    return int64_t{prefill.first_row + token} * problem.attention.heads + head;
  };
  const auto for_each_piece = [&](auto visit) {
#pragma unroll 2
    for (int row = threadIdx.x / Heads::kPieces; row < kBlockRows;
         row += kPrefillThreads / Heads::kPieces) {
      const int piece = threadIdx.x % Heads::kPieces;
      visit(row, queries.Next(row / Heads::kRows).At(row % Heads::kRows, piece),
            static_cast<uint4*>(problem.out) + row_head_of(row) * Heads::kPieces + piece);
    }
  };

  const PagedKeys<kHeadDim, kType> cache(problem.kv, prefill.first.slot, kv_head);
  const int first_position = prefill.first.position + token_of(0);
  // Every row sees the first token of every split, and so has a best score in it.
  const auto start_of = [&](int part) {
    return (first_position / kPageTokens + 1) * part / splits * kPageTokens;
  };
  const int last_position =
      split + 1 < splits ? start_of(split + 1) - 1 : prefill.first.position + token_of(rows - 1);
  auto page = cache.At(start_of(split));
  for_each_piece([](int /*row*/, uint4* shared, uint4* global) { CopyAsync(shared, global); });
  keys.RequestPage(page);

  WarpQueries<kHeadDim, kTiles> warp;
#pragma unroll 1
  for (int position = start_of(split); position <= last_position; position += kPageTokens) {
    const int next_page = cache.PageOf(min(position + kPageTokens, last_position));
    keys.AwaitPage(page);
    values.RequestPage(page.NextTable());
    warp.Score(queries, keys);
    values.AwaitPage(page.NextTable());
    page = cache.In(next_page, 0);
    if (position + kPageTokens <= last_position) keys.RequestPage(page);
    if (position + kPageTokens - 1 > first_position) {
      warp.Mask([&](int row) { return prefill.first.position + token_of(row) - position; });
    }
    warp.OnlineSoftmax(problem.attention.scale * kLog2E);
    warp.AddValues(values);
  }

  if (splits > 1) {
    AwaitOwnCopies();  // An empty split has not waited for them.
    return warp.Send([&](int row) {
      float* partials = args.PartialsOf<kHeadDim>(row_head_of(row));
      return row < rows ? partials + split * PartialHead<kHeadDim>::kFloats : nullptr;
    });
  }
  __syncthreads();
  warp.Finish([&](int row) {
    return [tile = queries.Next(row / Heads::kRows), row](int piece, float2 pair) {
      reinterpret_cast<uint32_t*>(tile.At(row % Heads::kRows, piece))[LaneColumn()] =
          PackActivations(pair.x, pair.y);
    };
  });
  __syncthreads();
  for_each_piece([&](int row, uint4* shared, uint4* global) {
    if (row < rows) *global = *shared;
  });
}

// The grid is (a chunk's rows * heads / warps, chunks).
template <int kHeadDim>
__global__ void __launch_bounds__(kPrefillThreads)
    MergeSplits(const __grid_constant__ PrefillArgs args) {
  AwaitPrevious();
  AllowNext();
  const PrefillChunk prefill = args.prefills[blockIdx.y];
  const int heads = args.problem.attention.heads;
  const int index = blockIdx.x * kPrefillWarps + Warp();
  if (index >= prefill.rows * heads) return;
  const int64_t row_head = int64_t{prefill.first_row} * heads + index;
  PartialHead<kHeadDim>::MergeSent(args.PartialsOf<kHeadDim>(row_head), args.splits)
      .Finish(static_cast<half*>(args.problem.out) + row_head * kHeadDim);
}

int QueryRows(const Attention& attention, const PrefillChunk& prefill) {
  return prefill.rows * std::min(attention.group_size, attention.heads);
}

// As many as give each multiprocessor two blocks, if the longest context and `spare` allow.
template <int kHeadDim>
int ChooseSplits(const DeviceTraits& traits, const Attention& attention,
                 std::span<const PrefillChunk> prefills, std::span<std::byte> spare) {
  int blocks = 0;
  int pages = 0;
  for (const PrefillChunk& prefill : prefills) {
    blocks += attention.kv_heads * DivideUp(QueryRows(attention, prefill), kPrefillWarps * 16);
    pages = std::max(pages, prefill.first.position / kPageTokens);
  }
  const int64_t rows =
      prefills.back().first_row + prefills.back().rows - prefills.front().first_row;
  const int64_t split_bytes = rows * attention.heads * PartialHead<kHeadDim>::kFloats * 4;
  const int room = static_cast<int>(std::min<int64_t>(std::ssize(spare) / split_bytes, 2 * kWarp));
  return std::max(std::min({2 * traits.multiprocessors / blocks, pages / kSplitPages, room}), 1);
}

template <int kHeadDim, int kTiles>
constexpr int kSharedBytes =
    (kPrefillWarps * kTiles * 16 + 2 * kPageTokens) * kHeadDim * sizeof(half);

template <int kHeadDim, KvType kType>
void LaunchPrefills(Launcher& launcher, const AttentionProblem& problem,
                    std::span<const PrefillChunk> prefills, std::span<std::byte> spare) {
  const Attention& attention = problem.attention;
  const DeviceTraits& traits = launcher.traits();
  PrefillArgs args = {.problem = problem,
                      .splits = ChooseSplits<kHeadDim>(traits, attention, prefills, spare),
                      .partials = reinterpret_cast<float*>(spare.data())};
  std::ranges::copy(prefills, args.prefills);
  const PrefillChunk longest = std::ranges::max(prefills, {}, &PrefillChunk::rows);
  const auto grid = [&](int tiles, int shared_bytes) {
    const int blocks = DivideUp(QueryRows(attention, longest), kPrefillWarps * tiles * 16);
    return Grid{dim3(attention.kv_heads * args.splits, blocks, prefills.size()), kPrefillThreads,
                shared_bytes};
  };
  // Two tiles a warp halve the reads of shared memory, and pay if two such blocks fit side by side
  // and there are enough of them.
  const Grid large = grid(2, kSharedBytes<kHeadDim, 2>);
  if (args.splits == 1 && traits.shared_bytes > 2 * large.shared_bytes &&
      static_cast<int>(large.blocks.x * large.blocks.y) >= traits.multiprocessors) {
    return launcher.Launch(PrefillKernel<kHeadDim, kType, 2>, large, args);
  }
  launcher.Launch(PrefillKernel<kHeadDim, kType, 1>, grid(1, kSharedBytes<kHeadDim, 1>), args);
  if (args.splits == 1) return;
  const dim3 merges(DivideUp(longest.rows * attention.heads, kPrefillWarps), prefills.size());
  launcher.Launch(MergeSplits<kHeadDim>, {merges, kPrefillThreads}, args);
}

// Returns false, having done nothing, if the chunk is too short to gain or `spare` is too small.
template <int kHeadDim>
bool AttendWidened(Launcher& launcher, AttentionProblem problem, const PrefillChunk& prefill,
                   std::span<std::byte> spare) {
  const WidenedPages<kHeadDim> pages(problem, prefill, spare.data());
  if (QueryRows(problem.attention, prefill) < kWideningRows || pages.bytes() > std::ssize(spare))
    return false;
  problem.kv = pages.Fill(launcher);
  LaunchPrefills<kHeadDim, KvType::kF16>(launcher, problem, {&prefill, 1},
                                         spare.subspan(pages.bytes()));
  return true;
}

}  // namespace

void StoreHeads(Launcher& launcher, const AttentionProblem& problem, int first_row, int rows) {
  WithKvShape(problem, [&](auto head_dim, auto type) {
    launcher.Launch(PrepareHeads<head_dim(), type()>, {dim3(rows), kPrefillThreads},
                    {problem, first_row});
  });
}

void PrefillAttention(Launcher& launcher, const AttentionProblem& problem,
                      std::span<const PrefillChunk> prefills, std::span<std::byte> spare) {
  const int first_row = prefills.front().first_row;
  const int rows = prefills.back().first_row + prefills.back().rows - first_row;
  StoreHeads(launcher, problem, first_row, rows);
  WithKvShape(problem, [&](auto head_dim, auto type) {
    std::vector<PrefillChunk> left;
    for (const PrefillChunk& prefill : prefills) {
      if (type() == KvType::kF16 || !AttendWidened<head_dim()>(launcher, problem, prefill, spare))
        left.push_back(prefill);
    }
    for (size_t i = 0; i < left.size(); i += kLaunchPrefills) {
      const size_t count = std::min<size_t>(kLaunchPrefills, left.size() - i);
      LaunchPrefills<head_dim(), type()>(launcher, problem, {&left[i], count}, spare);
    }
  });
}

}  // namespace yoke::cuda
