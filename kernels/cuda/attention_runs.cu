// Causal flash attention for runs of prompt tokens. A first kernel prepares the heads: keys and
// values go to the cache, and queries to the output, where the results then replace them.
//
// A query row is one token with one query head. A block takes consecutive query rows of one KV
// head, so that a page of keys and values is read once for the whole group of heads.
#include <algorithm>

#include "common/arithmetic.h"
#include "kernels/cuda/attention_heads.cuh"
#include "kernels/cuda/kv_codes.cuh"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/cuda/warpgroups.cuh"

namespace yoke::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kLaunchRuns = 16;

struct PrepareArgs {
  AttentionProblem problem;
  int first_row;
};

template <int kWidth, KvType kType>
__global__ void __launch_bounds__(kThreads) PrepareHeads(const __grid_constant__ PrepareArgs args) {
  const AttentionProblem& problem = args.problem;
  const int row = args.first_row + blockIdx.x;
  const auto [slot, position] = problem.places[row];
  const RowHeads<kWidth> heads(problem, row, position);
  AwaitPrevious();
  AllowNext();
  constexpr int kBatch = 4;  // Loads in flight.
  const int count = problem.attention.heads;
  half* queries = static_cast<half*>(problem.out) + int64_t{row} * count * kWidth;
  for (int first = Warp() * kBatch; first < count; first += kWarps * kBatch) {
    WarpHead<kWidth> raw[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) raw[i] = heads.RawQuery(min(first + i, count - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i < count) heads.Query(raw[i]).Store(queries + (first + i) * kWidth);
    }
  }
  for (int kv_head = Warp(); kv_head < problem.attention.kv_heads; kv_head += kWarps) {
    const PagedKeys<kWidth, kType> cache(problem.kv, slot, kv_head);
    const auto key = cache.At(position);
    const WarpHead<kWidth> value = heads.Value(kv_head);
    heads.Key(heads.RawKey(kv_head)).Store(key);
    value.Store(key.NextTable());
  }
}

// 64 heads in shared memory, as 16-byte pieces: the first eight pieces of each, then the next
// eight. Eight consecutive rows keep a piece in different banks.
template <int kWidth>
struct SharedHeads {
  static constexpr int kRows = kPageTokens;
  static constexpr int kPieces = kWidth / 8;
  uint4* data;

  // The start of the 128 bytes that hold `piece` of `row`.
  static constexpr YOKE_DEVICE int Line(int row, int piece) {
    return (piece / 8 * kRows + row) * 8;
  }

  YOKE_DEVICE SharedHeads Next(int count = 1) const { return {data + count * kRows * kPieces}; }
  YOKE_DEVICE uint4* At(int row, int piece) const {
    return data + Line(row, piece) + (piece % 8 ^ row % 8);
  }

  YOKE_DEVICE void RequestPage(PagedHead<kWidth, KvType::kF16> source) const {
    uint4* target = At(threadIdx.x / kPieces, threadIdx.x % kPieces);
#pragma unroll
    for (int row = 0; row < kRows; row += kThreads / kPieces) {
      CopyAsync(target + Line(row, 0),
                reinterpret_cast<const uint4*>(source.data) + threadIdx.x + row * kPieces);
    }
  }

  YOKE_DEVICE void RequestPage(PagedHead<kWidth, KvType::kInt8> source) const {
    ForEachSixteen(source.scales, [&](const SixteenCodes& codes, int i) {
      codes.Request(reinterpret_cast<const uint4*>(source.data) + i);
    });
  }

  // A barrier for the whole block, after which the page is there as float16.
  template <KvType kType>
  YOKE_DEVICE void AwaitPage(PagedHead<kWidth, kType> source) const {
    AwaitOwnCopies();
    if constexpr (kType == KvType::kInt8) {
      ForEachSixteen(source.scales, [](const SixteenCodes& codes, int /*i*/) { codes.Expand(); });
    }
#ifdef YOKE_WARPGROUPS
    PublishToProducts();
#endif
    __syncthreads();
  }

  template <typename Visit>
  YOKE_DEVICE void ForEachSixteen(const uint16_t* scales, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kRows * kPieces / 2; first += kThreads) {
      const int i = first + threadIdx.x;
      const int row = 2 * i / kPieces;
      visit(SixteenCodes{At(row, 2 * i % kPieces), At(row, 2 * i % kPieces + 1), scales + i / 2},
            i);
    }
  }
};

// A warp's 16 rows of each of kTiles tiles of 64 query rows. A lane has rows g and g + 8 of those.
template <int kWidth, int kTiles>
class WarpQueries {
 public:
  using Heads = SharedHeads<kWidth>;

  YOKE_DEVICE WarpQueries() {
#pragma unroll
    for (auto& best : best_) best[0] = best[1] = kNoScore;
  }

  static YOKE_DEVICE int FirstRow(int tile) { return tile * Heads::kRows + Warp() * 16; }

  YOKE_DEVICE void Score(Heads queries, Heads keys) {
#ifdef YOKE_WARPGROUPS
    BeginProducts();
#pragma unroll
    for (int i = 0; i < kTiles * Heads::kPieces / 2; ++i) {
      const int tile = i % kTiles;
      const int piece = i / kTiles * 2;
      const int offset = Heads::Line(0, piece) + piece % 8;
      StartProduct([&](int eight) { return scores_[tile][eight]; },
                   SharedOperand(queries.Next(tile).data).After(offset),
                   SharedOperand(keys.data).After(offset), piece > 0);
    }
    EndProducts();
    AwaitProducts<0>();
    Pin(scores_);
#else
#pragma unroll
    for (int i = 0; i < kTiles * kEights * 4; ++i)
      scores_[i / 4 / kEights][i / 4 % kEights][i % 4] = 0;
#pragma unroll
    for (int piece = 0; piece < Heads::kPieces; piece += 2) {
      uint32_t q[kTiles][4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        LoadTiles(q[tile], queries.Next(tile).At(FirstRow(0) + Lane() % 16, piece + Lane() / 16));
      }
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        uint32_t k[4];
        LoadTiles(k, keys.At(Lane() / 16 * 8 + Lane() % 8, piece + Lane() / 8 % 2) +
                         Heads::Line(eight * 8, 0));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Mma(scores_[tile][eight], q[tile], k[0], k[1]);
          Mma(scores_[tile][eight + 1], q[tile], k[2], k[3]);
        }
      }
    }
#endif
  }

  // Drops the scores after token `last_of(row)` of the page.
  template <typename LastOf>
  YOKE_DEVICE void Mask(LastOf last_of) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int last = last_of(FirstRow(i / 2) + i % 2 * 8 + LaneRow()) - 2 * LaneColumn();
#pragma unroll
      for (int j = 0; j < 2 * kEights; ++j) {
        if (j / 2 * 8 + j % 2 > last) scores_[i / 2][j / 2][i % 2 * 2 + j % 2] = kNoScore;
      }
    }
  }

  // Turns scores into weights. `scale` leads from a score to its exponent in base 2.
  YOKE_DEVICE void Weigh(float scale) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2;
      const int low = i % 2 * 2;
      float& best = best_[tile][i % 2];
      float page_best = kNoScore;
#pragma unroll
      for (const auto& scores : scores_[tile]) {
        page_best = fmaxf(page_best, fmaxf(scores[low], scores[low + 1]));
      }
      page_best = MaxLanes<4>(page_best) * scale;
      // The sums are rescaled only when a weight would pass 2^8, which is rare after the first
      // pages.
      if (__any_sync(kAllLanes, page_best > best + 8)) {
        const float decay = Exp2(best - fmaxf(best, page_best));
        best = fmaxf(best, page_best);
        totals_[tile][i % 2] *= decay;
#pragma unroll
        for (auto& sums : sums_[tile]) sums[low] *= decay, sums[low + 1] *= decay;
      }
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const float first = Exp2(fmaf(scores_[tile][eight][low], scale, -best));
        const float second = Exp2(fmaf(scores_[tile][eight][low + 1], scale, -best));
        totals_[tile][i % 2] += first + second;
        weights_[tile][eight / 2][eight % 2 * 2 + i % 2] = PackHalves(first, second);
      }
    }
  }

  YOKE_DEVICE void AddValues(Heads values) {
#ifdef YOKE_WARPGROUPS
    Pin(sums_);
    Pin(weights_);
    BeginProducts();
#pragma unroll
    for (int step = 0; step < kEights / 2; ++step) {
#pragma unroll
      for (int i = 0; i < kTiles * Heads::kPieces / 8; ++i) {
        const int tile = i % kTiles;
        const int piece = i / kTiles * 8;
        StartProduct<true>([&](int eight) { return sums_[tile][piece + eight]; },
                           weights_[tile][step],
                           SharedOperand(values.data).After(Heads::Line(step * 16, piece)));
      }
    }
    EndProducts();
    AwaitProducts<0>();
    Pin(sums_);
#else
#pragma unroll
    for (int step = 0; step < kEights / 2; ++step) {
#pragma unroll
      for (int piece = 0; piece < Heads::kPieces; piece += 2) {
        uint32_t v[4];
        LoadTransposedTiles(
            v, values.At(Lane() % 16, piece + Lane() / 16) + Heads::Line(step * 16, 0));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          Mma(sums_[tile][piece], weights_[tile][step], v[0], v[1]);
          Mma(sums_[tile][piece + 1], weights_[tile][step], v[2], v[3]);
        }
      }
    }
#endif
  }

  YOKE_DEVICE void Finish(Heads out) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float inverse = __fdividef(1, SumLanes<4>(totals_[i / 2][i % 2]));
#pragma unroll
      for (int piece = 0; piece < Heads::kPieces; ++piece) {
        const float* sums = sums_[i / 2][piece] + i % 2 * 2;
        auto* words = reinterpret_cast<uint32_t*>(
            out.Next(i / 2).At(FirstRow(0) + i % 2 * 8 + LaneRow(), piece));
        words[LaneColumn()] = PackActivations(sums[0] * inverse, sums[1] * inverse);
      }
    }
  }

 private:
  static constexpr int kEights = kPageTokens / 8;

  float scores_[kTiles][kEights][4];
  uint32_t weights_[kTiles][kEights / 2][4];
  float sums_[kTiles][Heads::kPieces][4] = {};
  float best_[kTiles][2];
  float totals_[kTiles][2] = {};
};

struct RunArgs {
  AttentionProblem problem;
  Run runs[kLaunchRuns];
};

// The grid is (KV heads, tiles of query rows, runs).
template <int kWidth, KvType kType, int kTiles>
__global__ void __launch_bounds__(kThreads, 2) AttendRun(const __grid_constant__ RunArgs args) {
  using Heads = SharedHeads<kWidth>;
  constexpr int kBlockRows = kWarps * kTiles * 16;
  AwaitPrevious();
  AllowNext();
  const AttentionProblem& problem = args.problem;
  const Run run = args.runs[blockIdx.z];
  const HeadGroup group(problem.attention, blockIdx.x);
  // The last tiles have the most to do, so they start first.
  const int first_row = (gridDim.y - 1 - blockIdx.y) * kBlockRows;
  const int rows = min(kBlockRows, run.rows * group.count - first_row);
  if (rows <= 0) return;
  const Heads queries = {Shared<uint4>()};
  const Heads keys = queries.Next(kTiles);
  const Heads values = keys.Next();
  const auto token_of = [&](int row) { return (first_row + min(row, rows - 1)) / group.count; };
  const auto for_each_piece = [&](auto visit) {
#pragma unroll 2
    for (int row = threadIdx.x / Heads::kPieces; row < kBlockRows;
         row += kThreads / Heads::kPieces) {
      const int token = token_of(row);
      const int head = group.first + first_row + min(row, rows - 1) - token * group.count;
      const int64_t index = int64_t{run.first_row + token} * problem.attention.heads + head;
      const int piece = threadIdx.x % Heads::kPieces;
      visit(row, queries.Next(row / Heads::kRows).At(row % Heads::kRows, piece),
            static_cast<uint4*>(problem.out) + index * Heads::kPieces + piece);
    }
  };

  const PagedKeys<kWidth, kType> cache(problem.kv, run.first.slot, blockIdx.x);
  const int first_position = run.first.position + token_of(0);
  const int last_position = run.first.position + token_of(rows - 1);
  auto page = cache.At(0);
  for_each_piece([](int /*row*/, uint4* shared, uint4* global) { CopyAsync(shared, global); });
  keys.RequestPage(page);

  WarpQueries<kWidth, kTiles> warp;
#pragma unroll 1
  for (int position = 0; position <= last_position; position += kPageTokens) {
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

  __syncthreads();
  warp.Finish(queries);
  __syncthreads();
  for_each_piece([&](int row, uint4* shared, uint4* global) {
    if (row < rows) *global = *shared;
  });
}

template <int kWidth, int kTiles>
constexpr int kSharedBytes = (kWarps * kTiles * 16 + 2 * kPageTokens) * kWidth * sizeof(half);

template <int kWidth, KvType kType>
void LaunchRuns(Queue& queue, const AttentionProblem& problem, std::span<const Run> runs) {
  const Attention& attention = problem.attention;
  RunArgs args = {.problem = problem};
  std::ranges::copy(runs, args.runs);
  const int query_rows =
      std::ranges::max(runs, {}, &Run::rows).rows * std::min(attention.group_size, attention.heads);
  const auto grid = [&](int tiles, int shared_bytes) {
    return Grid{dim3(attention.kv_heads, DivideUp(query_rows, kWarps * tiles * 16), runs.size()),
                kThreads, shared_bytes};
  };
  // Two tiles a warp halve the reads of shared memory, and pay if two such blocks fit side by side
  // and there are enough of them.
  const Grid large = grid(2, kSharedBytes<kWidth, 2>);
  const DeviceTraits& traits = queue.traits();
  if (traits.shared_bytes > 2 * large.shared_bytes &&
      static_cast<int>(large.blocks.x * large.blocks.y) >= traits.multiprocessors) {
    queue.Launch(AttendRun<kWidth, kType, 2>, large, args);
  } else {
    queue.Launch(AttendRun<kWidth, kType, 1>, grid(1, kSharedBytes<kWidth, 1>), args);
  }
}

}  // namespace

void AttendRuns(Queue& queue, const AttentionProblem& problem, std::span<const Run> runs) {
  const int first_row = runs.front().first_row;
  const int rows = runs.back().first_row + runs.back().rows - first_row;
  WithKvShape(problem, [&](auto width, auto type) {
    queue.Launch(PrepareHeads<width(), type()>, {dim3(rows), kThreads}, {problem, first_row});
    for (size_t i = 0; i < runs.size(); i += kLaunchRuns) {
      LaunchRuns<width(), type()>(queue, problem,
                                  runs.subspan(i, std::min<size_t>(kLaunchRuns, runs.size() - i)));
    }
  });
}

}  // namespace yoke::cuda
