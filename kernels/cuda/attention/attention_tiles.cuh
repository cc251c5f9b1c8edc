// The inner steps of FlashAttention: tiles of 64 query rows against a page of keys and values.
#pragma once

#include "kernels/cuda/attention/kv_codes.cuh"
#include "kernels/cuda/attention/partial_head.cuh"
#include "kernels/cuda/tensor_cores.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

inline constexpr int kPrefillWarps = 4;
inline constexpr int kPrefillThreads = kPrefillWarps * kWarp;

// 64 heads in shared memory, as 16-byte pieces: the first eight pieces of each, then the next
// eight. Eight consecutive rows keep a piece in different banks.
template <int kHeadDim>
struct SharedHeads {
  static constexpr int kRows = kPageTokens;
  static constexpr int kPieces = kHeadDim / 8;
  uint4* data;

  // The start of the 128 bytes that hold `piece` of `row`.
  static constexpr YOKE_DEVICE int Line(int row, int piece) {
    return (piece / 8 * kRows + row) * 8;
  }

  YOKE_DEVICE SharedHeads Next(int count = 1) const { return {data + count * kRows * kPieces}; }
  YOKE_DEVICE uint4* At(int row, int piece) const {
    return data + Line(row, piece) + (piece % 8 ^ row % 8);
  }

  // Rows from `tokens` on become zero.
  YOKE_DEVICE void RequestPage(PagedHead<kHeadDim, KvType::kF16> source, int tokens = kRows) const {
    const int own = threadIdx.x / kPieces;
#pragma unroll
    for (int row = 0; row < kRows; row += kPrefillThreads / kPieces) {
      CopyAsync(At(own + row % 8, threadIdx.x % kPieces) + Line(row / 8 * 8, 0),
                reinterpret_cast<const uint4*>(source.data) + threadIdx.x + row * kPieces,
                tokens == kRows || own + row < tokens);
    }
  }

  YOKE_DEVICE void RequestPage(PagedHead<kHeadDim, KvType::kInt8> source,
                               int tokens = kRows) const {
    ForEachSixteen(source.scales, [&](const SixteenCodes& codes, int i) {
      codes.Request(reinterpret_cast<const uint4*>(source.data) + i,
                    tokens == kRows || 2 * i / kPieces < tokens);
    });
  }

  // A barrier for the whole block, after which the page is there as float16.
  template <KvType kType>
  YOKE_DEVICE void AwaitPage(PagedHead<kHeadDim, kType> source) const {
    AwaitOwnCopies();
    if constexpr (kType == KvType::kInt8) {
      ForEachSixteen(source.scales, [](const SixteenCodes& codes, int /*i*/) { codes.Expand(); });
    }
#ifdef YOKE_WGMMA
    FenceAsyncProxy();
#endif
    __syncthreads();
  }

  template <typename Visit>
  YOKE_DEVICE void ForEachSixteen(const uint16_t* scales, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kRows * kPieces / 2; first += kPrefillThreads) {
      const int i = first + threadIdx.x;
      const int row = 2 * i / kPieces;
      visit(SixteenCodes{At(row, 2 * i % kPieces), At(row, 2 * i % kPieces + 1), scales + i / 2},
            i);
    }
  }
};

// A warp's 16 rows of each of kTiles tiles of 64 query rows. A lane has rows g and g + 8 of those.
template <int kHeadDim, int kTiles>
class WarpQueries {
 public:
  using Heads = SharedHeads<kHeadDim>;

  YOKE_DEVICE WarpQueries() {
#pragma unroll
    for (auto& best : best_) best[0] = best[1] = kNoScore;
  }

  static YOKE_DEVICE int FirstRow(int tile) { return tile * Heads::kRows + Warp() * 16; }

  YOKE_DEVICE void Score(Heads queries, Heads keys) {
#ifdef YOKE_WGMMA
    WgmmaFence();
#pragma unroll
    for (int i = 0; i < kTiles * Heads::kPieces / 2; ++i) {
      const int tile = i % kTiles;
      const int piece = i / kTiles * 2;
      const int offset = Heads::Line(0, piece) + piece % 8;
      Wgmma([&](int eight) { return scores_[tile][eight]; },
            SharedOperand(queries.Next(tile).data).After(offset),
            SharedOperand(keys.data).After(offset), piece > 0);
    }
    WgmmaCommit();
    WgmmaWait<0>();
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

  // Drops the scores of token i of the page unless bit i >> shift is set, in the lane's word for
  // its row. `shift` is at least 1. A row may lose a whole page.
  YOKE_DEVICE void Select(const uint32_t (&bits)[2 * kTiles], int shift) {
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const uint32_t bit = 1U << ((8 * eight + 2 * LaneColumn()) >> shift);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        if ((bits[i / 2] & bit) == 0) scores_[i / 4][eight][i % 4] = -INFINITY;
      }
    }
  }

  // Comes first. A sink has the exponent `sink_of(row)`, in base 2, and no value.
  template <typename SinkOf>
  YOKE_DEVICE void AddSinks(SinkOf sink_of) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      best_[i / 2][i % 2] = sink_of(FirstRow(i / 2) + i % 2 * 8 + LaneRow());
      totals_[i / 2][i % 2] = 1;
    }
  }

  // Turns scores into weights. `scale` leads from a score to its exponent in base 2.
  YOKE_DEVICE void OnlineSoftmax(float scale) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2;
      const int low = i % 2 * 2;
      float& best = best_[tile][i % 2];
      float page_best = -INFINITY;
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
        weights_[tile][eight / 2][eight % 2 * 2 + i % 2] = PackHalves(first, second);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (const auto& step : weights_[tile]) AddRowSums(step, totals_[tile][0], totals_[tile][1]);
    }
  }

  YOKE_DEVICE void AddValues(Heads values) {
#ifdef YOKE_WGMMA
    Pin(sums_);
    Pin(weights_);
    WgmmaFence();
#pragma unroll
    for (int step = 0; step < kEights / 2; ++step) {
#pragma unroll
      for (int i = 0; i < kTiles * Heads::kPieces / 8; ++i) {
        const int tile = i % kTiles;
        const int piece = i / kTiles * 8;
        Wgmma<64, true>([&](int eight) { return sums_[tile][piece + eight]; }, weights_[tile][step],
                        SharedOperand(values.data).After(Heads::Line(step * 16, piece)));
      }
    }
    WgmmaCommit();
    WgmmaWait<0>();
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

  // Calls writer_of(row)(piece, pair) for the lane's pair of results in each piece.
  template <typename WriterOf>
  YOKE_DEVICE void Finish(WriterOf writer_of) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float inverse = __fdividef(1, totals_[i / 2][i % 2]);
      const auto write = writer_of(FirstRow(i / 2) + i % 2 * 8 + LaneRow());
#pragma unroll
      for (int piece = 0; piece < Heads::kPieces; ++piece) {
        const float* sums = sums_[i / 2][piece] + i % 2 * 2;
        write(piece, float2{sums[0] * inverse, sums[1] * inverse});
      }
    }
  }

  // Stores each row as PartialHead::Send does, at `place_of(row)` unless that is null.
  template <typename PlaceOf>
  YOKE_DEVICE void Send(PlaceOf place_of) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const float total = totals_[i / 2][i % 2];
      const float inverse = total > 0 ? __fdividef(1, total) : 0;
      float* stored = place_of(FirstRow(i / 2) + i % 2 * 8 + LaneRow());
      if (stored == nullptr) continue;
#pragma unroll
      for (int piece = 0; piece < Heads::kPieces; ++piece) {
        const float* sums = sums_[i / 2][piece] + i % 2 * 2;
        PartialHead<kHeadDim>::SentPair(stored, piece * 4 + LaneColumn()) =
            PackActivations(sums[0] * inverse, sums[1] * inverse);
      }
      if (LaneColumn() == 0)
        PartialHead<kHeadDim>::SentWeight(stored) = {best_[i / 2][i % 2], total};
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

}  // namespace yoke::cuda
