// Causal flash attention for runs of prompt tokens. A first kernel prepares the heads: keys and
// values go to the cache, and queries to the output, where the results then replace them.
//
// A query row is one token with one query head. A block takes consecutive query rows of one KV
// head, so that a page of keys and values is read once for the whole group of heads. Where
// that gives too few blocks, the context is split among more, and a third kernel merges them.
#include <algorithm>
#include <vector>

#include "common/base/arithmetic.h"
#include "kernels/cuda/attention/attention_tiles.cuh"
#include "kernels/cuda/attention/widened_pages.cuh"

namespace yoke::cuda {
namespace {

constexpr int kLaunchRuns = 16;
// The fewest pages that are worth a split of their own.
constexpr int kSplitPages = 4;
// With this many query rows, 8-bit pages are widened once, and not again by every block.
constexpr int kWideningRows = 512;

struct PrepareArgs {
  AttentionProblem problem;
  int first_row;
};

template <int kWidth, KvType kType>
__global__ void __launch_bounds__(kRunThreads)
    PrepareHeads(const __grid_constant__ PrepareArgs args) {
  const AttentionProblem& problem = args.problem;
  const int row = args.first_row + blockIdx.x;
  const auto [slot, position] = problem.places[row];
  const RowHeads<kWidth> heads(problem, row, position);
  AwaitPrevious();
  AllowNext();
  constexpr int kBatch = 4;  // Loads in flight.
  const int count = problem.attention.heads;
  half* queries = static_cast<half*>(problem.out) + int64_t{row} * count * kWidth;
  for (int first = Warp() * kBatch; first < count; first += kRunWarps * kBatch) {
    WarpHead<kWidth> raw[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) raw[i] = heads.RawQuery(min(first + i, count - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) heads.Query(raw[i]).Store(queries + (first + i) * kWidth);
    }
  }
  for (int kv_head = Warp(); kv_head < problem.attention.kv_heads; kv_head += kRunWarps) {
    const PagedKeys<kWidth, kType> cache(problem.kv, slot, kv_head);
    const auto key = cache.At(position);
    const WarpHead<kWidth> value = heads.Value(kv_head);
    heads.Key(heads.RawKey(kv_head)).Store(key);
    value.Store(key.NextTable());
  }
}

struct RunArgs {
  AttentionProblem problem;
  Run runs[kLaunchRuns];
  int splits;
  float* partials;  // [rows from the first run's on][heads][splits], as PartialHead::Send has them.

  template <int kWidth>
  YOKE_DEVICE float* PartialsOf(int64_t row_head) const {
    const int64_t first = int64_t{runs[0].first_row} * problem.attention.heads;
    return partials + (row_head - first) * splits * PartialHead<kWidth>::kFloats;
  }
};

// The grid is (KV heads * splits, tiles of query rows, runs). Only single tiles have splits.
template <int kWidth, KvType kType, int kTiles>
__global__ void __launch_bounds__(kRunThreads, 2) AttendRun(const __grid_constant__ RunArgs args) {
  using Heads = SharedHeads<kWidth>;
  constexpr int kBlockRows = kRunWarps * kTiles * 16;
  AwaitPrevious();
  AllowNext();
  const AttentionProblem& problem = args.problem;
  const Run run = args.runs[blockIdx.z];
  const int splits = kTiles == 1 ? args.splits : 1;
  const int kv_head = blockIdx.x / splits;
  const int split = blockIdx.x % splits;
  const HeadGroup group(problem.attention, kv_head);
  // The last tiles have the most to do, so they start first.
  const int first_row = (gridDim.y - 1 - blockIdx.y) * kBlockRows;
  const int rows = min(kBlockRows, run.rows * group.count - first_row);
  if (rows <= 0) return;
  const Heads queries = {Shared<uint4>()};
  const Heads keys = queries.Next(kTiles);
  const Heads values = keys.Next();
  const auto token_of = [&](int row) { return (first_row + min(row, rows - 1)) / group.count; };
  const auto row_head_of = [&](int row) {
    const int token = token_of(row);
    const int head = group.first + first_row + min(row, rows - 1) - token * group.count;
    return int64_t{run.first_row + token} * problem.attention.heads + head;
  };
  const auto for_each_piece = [&](auto visit) {
#pragma unroll 2
    for (int row = threadIdx.x / Heads::kPieces; row < kBlockRows;
         row += kRunThreads / Heads::kPieces) {
      const int piece = threadIdx.x % Heads::kPieces;
      visit(row, queries.Next(row / Heads::kRows).At(row % Heads::kRows, piece),
            static_cast<uint4*>(problem.out) + row_head_of(row) * Heads::kPieces + piece);
    }
  };

  const PagedKeys<kWidth, kType> cache(problem.kv, run.first.slot, kv_head);
  const int first_position = run.first.position + token_of(0);
  // Every row sees the first token of every split, and so has a best score in it.
  const auto start_of = [&](int part) {
    return (first_position / kPageTokens + 1) * part / splits * kPageTokens;
  };
  const int last_position =
      split + 1 < splits ? start_of(split + 1) - 1 : run.first.position + token_of(rows - 1);
  auto page = cache.At(start_of(split));
  for_each_piece([](int /*row*/, uint4* shared, uint4* global) { CopyAsync(shared, global); });
  keys.RequestPage(page);

  WarpQueries<kWidth, kTiles> warp;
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
      warp.Mask([&](int row) { return run.first.position + token_of(row) - position; });
    }
    warp.Weigh(problem.attention.scale * kLog2E);
    warp.AddValues(values);
  }

  if (splits > 1) {
    AwaitOwnCopies();  // An empty split has not waited for them.
    return warp.Send([&](int row) {
      float* partials = args.PartialsOf<kWidth>(row_head_of(row));
      return row < rows ? partials + split * PartialHead<kWidth>::kFloats : nullptr;
    });
  }
  __syncthreads();
  warp.Finish(queries);
  __syncthreads();
  for_each_piece([&](int row, uint4* shared, uint4* global) {
    if (row < rows) *global = *shared;
  });
}

// The grid is (a run's rows * heads / warps, runs).
template <int kWidth>
__global__ void __launch_bounds__(kRunThreads) MergeSplits(const __grid_constant__ RunArgs args) {
  AwaitPrevious();
  AllowNext();
  const Run run = args.runs[blockIdx.y];
  const int heads = args.problem.attention.heads;
  const int index = blockIdx.x * kRunWarps + Warp();
  if (index >= run.rows * heads) return;
  const int64_t row_head = int64_t{run.first_row} * heads + index;
  PartialHead<kWidth>::MergeSent(args.PartialsOf<kWidth>(row_head), args.splits)
      .Finish(static_cast<half*>(args.problem.out) + row_head * kWidth);
}

int QueryRows(const Attention& attention, const Run& run) {
  return run.rows * std::min(attention.group_size, attention.heads);
}

// As many as give each multiprocessor two blocks, if the longest context and `spare` allow.
template <int kWidth>
int ChooseSplits(const DeviceTraits& traits, const Attention& attention, std::span<const Run> runs,
                 std::span<std::byte> spare) {
  int blocks = 0;
  int pages = 0;
  for (const Run& run : runs) {
    blocks += attention.kv_heads * DivideUp(QueryRows(attention, run), kRunWarps * 16);
    pages = std::max(pages, run.first.position / kPageTokens);
  }
  const int64_t rows = runs.back().first_row + runs.back().rows - runs.front().first_row;
  const int64_t split_bytes = rows * attention.heads * PartialHead<kWidth>::kFloats * 4;
  const int room = static_cast<int>(std::min<int64_t>(std::ssize(spare) / split_bytes, 2 * kWarp));
  return std::max(std::min({2 * traits.multiprocessors / blocks, pages / kSplitPages, room}), 1);
}

template <int kWidth, int kTiles>
constexpr int kSharedBytes = (kRunWarps * kTiles * 16 + 2 * kPageTokens) * kWidth * sizeof(half);

template <int kWidth, KvType kType>
void LaunchRuns(Queue& queue, const AttentionProblem& problem, std::span<const Run> runs,
                std::span<std::byte> spare) {
  const Attention& attention = problem.attention;
  const DeviceTraits& traits = queue.traits();
  RunArgs args = {.problem = problem,
                  .splits = ChooseSplits<kWidth>(traits, attention, runs, spare),
                  .partials = reinterpret_cast<float*>(spare.data())};
  std::ranges::copy(runs, args.runs);
  const Run longest = std::ranges::max(runs, {}, &Run::rows);
  const auto grid = [&](int tiles, int shared_bytes) {
    const int blocks = DivideUp(QueryRows(attention, longest), kRunWarps * tiles * 16);
    return Grid{dim3(attention.kv_heads * args.splits, blocks, runs.size()), kRunThreads,
                shared_bytes};
  };
  // Two tiles a warp halve the reads of shared memory, and pay if two such blocks fit side by side
  // and there are enough of them.
  const Grid large = grid(2, kSharedBytes<kWidth, 2>);
  if (args.splits == 1 && traits.shared_bytes > 2 * large.shared_bytes &&
      static_cast<int>(large.blocks.x * large.blocks.y) >= traits.multiprocessors) {
    return queue.Launch(AttendRun<kWidth, kType, 2>, large, args);
  }
  queue.Launch(AttendRun<kWidth, kType, 1>, grid(1, kSharedBytes<kWidth, 1>), args);
  if (args.splits == 1) return;
  const dim3 merges(DivideUp(longest.rows * attention.heads, kRunWarps), runs.size());
  queue.Launch(MergeSplits<kWidth>, {merges, kRunThreads}, args);
}

// Returns false, having done nothing, if the run is too short to gain or `spare` is too small.
template <int kWidth>
bool AttendWidened(Queue& queue, AttentionProblem problem, const Run& run,
                   std::span<std::byte> spare) {
  const WidenedPages<kWidth> pages(problem, run, spare.data());
  if (QueryRows(problem.attention, run) < kWideningRows || pages.bytes() > std::ssize(spare))
    return false;
  problem.kv = pages.Fill(queue);
  LaunchRuns<kWidth, KvType::kF16>(queue, problem, {&run, 1}, spare.subspan(pages.bytes()));
  return true;
}

}  // namespace

void AttendRuns(Queue& queue, const AttentionProblem& problem, std::span<const Run> runs,
                std::span<std::byte> spare) {
  const int first_row = runs.front().first_row;
  const int rows = runs.back().first_row + runs.back().rows - first_row;
  WithKvShape(problem, [&](auto width, auto type) {
    queue.Launch(PrepareHeads<width(), type()>, {dim3(rows), kRunThreads}, {problem, first_row});
    std::vector<Run> left;
    for (const Run& run : runs) {
      if (type() == KvType::kF16 || !AttendWidened<width()>(queue, problem, run, spare))
        left.push_back(run);
    }
    for (size_t i = 0; i < left.size(); i += kLaunchRuns) {
      const size_t count = std::min<size_t>(kLaunchRuns, left.size() - i);
      LaunchRuns<width(), type()>(queue, problem, {&left[i], count}, spare);
    }
  });
}

}  // namespace yoke::cuda
