// On Hopper, four producer warps bring the large-M GEMM's input into shared memory. Each takes
// every fourth eight of its rows, and they run ahead from one tile into the next.
#pragma once

#include "kernels/cuda/gemm/large_m_tile.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

inline constexpr int kWgmmaStages = 4;
inline constexpr int kProducerWarps = 4;
inline constexpr int kProducerThreads = kProducerWarps * kWarp;

struct Pipeline {
  // The rows' first 64 columns, and then their second, each as a SharedOperand.
  uint4 stages[kWgmmaStages][2][kStagePieces / 2];
  struct Header {
    Tile tile;  // With a null matrix after the block's last.
    int32_t output_rows[kLargeMTileRows];
    uint64_t filled;  // These two are mbarriers.
    uint64_t emptied;
  } headers[kWgmmaStages];
  Tile found[kProducerThreads];  // The producers' next.
};

#ifdef YOKE_WGMMA
YOKE_DEVICE void InitBarrier(uint64_t& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(&barrier)),
               "r"(arrivals)
               : "memory");
}

YOKE_DEVICE void Arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(&barrier))
               : "memory");
}

// Waits for the end of the phase with that parity. One before the first counts as ended.
YOKE_DEVICE void AwaitBarrier(uint64_t& barrier, int parity) {
  constexpr int kMostTries = 1 << 26;
#pragma unroll 1
  for (int tries = 0; tries < kMostTries; ++tries) {
    int done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.s32 %0, 1, 0, "
        "p; }"
        : "=r"(done)
        : "r"(SharedAddress(&barrier)), "r"(parity)
        : "memory");
    if (__all_sync(kAllLanes, done)) return;
  }
  __trap();
}

// `step` counts the slabs of all of a block's tiles.
YOKE_DEVICE Pipeline::Header& HeaderOf(uint32_t step) {
  return Shared<Pipeline>()->headers[step % kWgmmaStages];
}

// A lane unpacks a whole group of weights, while the tensor cores expect the four lanes of a row to
// alternate in pairs of values. So the input is rearranged to match: piece 4e + i of a row gets
// pair i of eighth e of each of the four groups.
class Producer {
 public:
  YOKE_DEVICE void Produce(const GemmProblem& problem, const Tile& tile) {
    const int rows = tile.rows;
    const int own_row = FirstRow(Lane() / 8) + Lane() % 8;
    const int output_row = tile.OutputRow(own_row);
    const uint32_t start = Tile::InputPiece(problem, output_row);
#pragma unroll 1
    for (int slab = tile.first_slab; slab < tile.end_slab; ++slab) {
      Pipeline::Header& header = NextStage(rows);
      header.output_rows[own_row] = output_row;
      if (threadIdx.x % kProducerThreads == 0) header.tile = tile;
      Request(problem, slab, rows, start);
      EndStage();
    }
  }

  YOKE_DEVICE void Finish() {
    Pipeline::Header& header = NextStage(0);
    if (threadIdx.x % kProducerThreads == 0) header.tile.matrix = nullptr;
    EndStage();
    AwaitOwnCopies();
    if (step_ > 1) Publish(step_ - 2, earlier_rows_);
    Publish(step_ - 1, 0);
  }

 private:
  // Of the warp's i-th eight.
  static YOKE_DEVICE int FirstRow(int i) {
    return (i * kProducerWarps + Warp() % kProducerWarps) * 8;
  }

  static YOKE_DEVICE uint4* StageOf(uint32_t step) {
    return Shared<Pipeline>()->stages[step % kWgmmaStages][0];
  }

  // The copies of two stages are under way at once.
  YOKE_DEVICE Pipeline::Header& NextStage(int rows) {
    AwaitCopyGroups<1>();
    if (step_ > 1) Publish(step_ - 2, earlier_rows_);
    earlier_rows_ = last_rows_;
    last_rows_ = rows;
    AwaitBarrier(HeaderOf(step_).emptied, (step_ / kWgmmaStages + 1) % 2);
    return HeaderOf(step_);
  }

  YOKE_DEVICE void EndStage() {
    CommitCopyGroup();
    ++step_;
  }

  // Each half of the warp copies every other row. Lane i has the `start` of the warp's i-th row.
  YOKE_DEVICE void Request(const GemmProblem& problem, int slab, int rows, uint32_t start) const {
    const int piece = Lane() % kRowPieces;
    const bool inside = (slab * kRowPieces + piece) * 8 < problem.matrix.columns;
    const uint4* source =
        static_cast<const uint4*>(problem.input) + (inside ? slab * kRowPieces + piece : 0);
    const int landing = Landing(Lane() / kRowPieces, piece / 4, piece % 4);
#pragma unroll 1
    for (int eight = 0; FirstRow(eight) < rows; ++eight) {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        CopyAsync(StageOf(step_) + (landing ^ i) + (FirstRow(eight) + i) * 8,
                  source + __shfl_sync(kAllLanes, start, 8 * eight + i + Lane() / kRowPieces),
                  inside);
      }
    }
  }

  static YOKE_DEVICE void Publish(uint32_t step, int rows) {
    __syncwarp();
#pragma unroll 1
    for (int eight = 0; FirstRow(eight) < rows; ++eight)
      Interleave(StageOf(step) + FirstRow(eight) * 8);
    FenceAsyncProxy();
    Arrive(HeaderOf(step).filled);
  }

  static YOKE_DEVICE int At(int row, int eighth, int i) {
    return eighth / 2 * kStagePieces / 2 + row * 8 + ((eighth % 2 * 4 + i) ^ row % 8);
  }

  // Where a copy puts a piece: among the four that it will be spread over, and in a free bank.
  static YOKE_DEVICE int Landing(int row, int group, int eighth) {
    return At(row, eighth, group ^ (eighth & 2));
  }

  // Eight rows, in an order that keeps the stores free of bank conflicts.
  static YOKE_DEVICE void Interleave(uint4* first) {
    const auto row = [](int i) { return i / 2 + i % 2 * 4; };
    uint32_t pairs[4][4];
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      LoadTiles(pairs[eighth], first + Landing(row(Lane() % 8), Lane() / 8, eighth));
    }
    __syncwarp();
#pragma unroll
    for (int eighth = 0; eighth < 4; ++eighth) {
      const uint32_t(&x)[4] = pairs[eighth];
      first[At(row(LaneRow()), eighth, LaneColumn())] = {x[0], x[1], x[2], x[3]};
    }
  }

  uint32_t step_ = 0;
  int last_rows_ = 0;  // Of the two steps before.
  int earlier_rows_ = 0;
};

// The block's tiles are every gridDim.x-th. Finding an expert's takes three dependent reads, so
// each thread finds one.
YOKE_DEVICE void ProduceTiles(const LargeMArgs& args) {
  const auto synchronise = [] {
    asm volatile("bar.sync 3, %0;" ::"n"(kProducerThreads) : "memory");
  };
  Tile* found = Shared<Pipeline>()->found;
  Producer producer;
#pragma unroll 1
  for (uint32_t i = 0, index = blockIdx.x; index < args.tiles();
       index += gridDim.x, i = (i + 1) % kProducerThreads) {
    if (i == 0) {
      const int thread = threadIdx.x % kProducerThreads;
      synchronise();
      found[thread] = FindTile(args, index + thread * gridDim.x);
      synchronise();
    }
    if (found[i].matrix != nullptr) producer.Produce(args.problem, found[i]);
  }
  producer.Finish();
}
#endif

}  // namespace yoke::cuda
