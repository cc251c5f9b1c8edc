// On Hopper, the large-M GEMM's input passes through a ring of stages in shared memory. Two warps
// load it, running ahead from one tile into the next, and two more interleave it. Those are apart
// because the fence that ends the interleaving would wait for all of a warp's loads.
#pragma once

#include "kernels/cuda/gemm/large_m_tile.cuh"
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {

inline constexpr int kWgmmaStages = 4;
// Each of a role's warps takes every other eight rows.
inline constexpr int kRoleWarps = 2;
inline constexpr int kRoleThreads = kRoleWarps * kWarp;

struct Pipeline {
  // The rows' first 64 columns, and then their second, each as a SharedOperand.
  uint4 stages[kWgmmaStages][2][kStagePieces / 2];
  alignas(16) uint32_t input_pieces[kLargeMTileRows];  // Of the tile that is being loaded.
  struct Barriers {
    uint64_t landed, filled, emptied;
  } barriers[kWgmmaStages];
  // Each stage can hold another tile, while one more is written out, and one is begun.
  static constexpr int kJobs = kWgmmaStages + 2;
  struct Job {
    Tile tile;  // With a null matrix after the block's last, and then with one empty stage.
    int32_t output_rows[kLargeMTileRows];
  } jobs[kJobs];
  Tile found[kRoleThreads];  // The loaders' next.
};

#ifdef YOKE_WGMMA
// `step` counts the slabs of all of a block's tiles, and `job` the tiles.
YOKE_DEVICE Pipeline::Barriers& BarriersOf(uint32_t step) {
  return Shared<Pipeline>()->barriers[step % kWgmmaStages];
}

YOKE_DEVICE int ParityOf(uint32_t step) { return step / kWgmmaStages % 2; }

YOKE_DEVICE uint4* StageOf(uint32_t step) {
  return Shared<Pipeline>()->stages[step % kWgmmaStages][0];
}

YOKE_DEVICE Pipeline::Job& JobOf(uint32_t job) {
  return Shared<Pipeline>()->jobs[job % Pipeline::kJobs];
}

// Of the warp's first eight.
YOKE_DEVICE int FirstRow() { return Warp() % kRoleWarps * 8; }

// Where piece 4a + b of a row lies in a stage.
YOKE_DEVICE int PieceIndex(int row, int a, int b) {
  return a / 2 * kStagePieces / 2 + row * 8 + Swizzled(row, a % 2 * 4 + b);
}

// A lane unpacks a whole group of weights, while the tensor cores expect the four lanes of a row to
// alternate in pairs of values. So eight rows of the input are interleaved to match: piece 4q + i
// gets pair i of quarter q of each of the four groups. Their order avoids bank conflicts.
YOKE_DEVICE void Interleave(uint4* stage, int first_row) {
  const auto row = [](int i) { return i / 2 + i % 2 * 4; };
  const int from = first_row * 8 + PieceIndex(row(Lane() % 8), Lane() / 8, 0);
  const int to = first_row * 8 + PieceIndex(row(LaneRow()), 0, LaneColumn());
  uint32_t pairs[4][4];
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    LoadTiles(pairs[quarter], stage + (from ^ quarter));
  }
  __syncwarp();
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const uint32_t(&x)[4] = pairs[quarter];
    stage[to ^ PieceIndex(0, quarter, 0)] = {x[0], x[1], x[2], x[3]};
  }
}

// Brings a tile's weights into the L2 cache ahead of the warps that multiply: all scales at the
// start, and the words of two slabs at a time.
YOKE_DEVICE void PrefetchWeights(const LargeMArgs& args, const Tile& tile, int slab) {
  constexpr int kSlabs = 2;
  if (!tile.leads || (slab - tile.first_slab) % kSlabs != 0) return;
  const LargeMPart& part = args.parts[tile.part];
  const bool is_first = slab == tile.first_slab;
  const int thread = threadIdx.x % kRoleThreads;
  const int shift = args.problem.up_offset_bytes != 0 ? 1 : 0;
  const int groups = part.matrix.columns / kGroupWeights;
  const int rows = min(kLargeMTileColumns, part.products - tile.first_column) >> shift;
  const int word_bytes = part.widths.word_bytes;
  const int begin = (is_first ? slab : slab + kSlabs) * kSlabGroups * word_bytes;
  const int end = min(min(slab + 2 * kSlabs, tile.end_slab) * kSlabGroups, groups) * word_bytes;
#pragma unroll 1
  for (int up = 0; up <= shift; ++up) {
    const Planes first = Planes::Of(tile.matrix + up * args.problem.up_offset_bytes, part.widths,
                                    int64_t{part.matrix.rows} * groups)
                             .Skip(part.widths, int64_t{tile.first_column >> shift} * groups);
#pragma unroll 1
    for (int row = thread; row < rows; row += kRoleThreads) {
#pragma unroll 1
      for (int byte = begin; byte < end; byte += kLineBytes) {
        PrefetchToL2(first.words + (row * groups * word_bytes + byte));
      }
    }
    if (!is_first || tile.split > 0) continue;
    const Planes last = first.Skip(part.widths, rows * groups);
    PrefetchToL2(thread, kRoleThreads, {first.sides, last.sides - first.sides});
    PrefetchToL2(thread, kRoleThreads, {first.heads, last.heads - first.heads});
  }
}

YOKE_DEVICE void InterleaveInputs(const LargeMArgs& args) {
#pragma unroll 1
  for (uint32_t job = 0, step = 0;; ++job) {
    AwaitBarrier(BarriersOf(step).landed, ParityOf(step));
    const Tile& tile = JobOf(job).tile;
    if (tile.matrix == nullptr) return Arrive(BarriersOf(step).filled);
#pragma unroll 1
    for (int slab = tile.first_slab, end = tile.end_slab; slab < end; ++slab, ++step) {
      PrefetchWeights(args, tile, slab);
      AwaitBarrier(BarriersOf(step).landed, ParityOf(step));
#pragma unroll 1
      for (int row = FirstRow(), rows = tile.rows; row < rows; row += 8 * kRoleWarps) {
        Interleave(StageOf(step), row);
      }
      FenceAsyncProxy();
      Arrive(BarriersOf(step).filled);
    }
  }
}

class Loader {
 public:
  YOKE_DEVICE void Load(const GemmProblem& problem, const Tile& tile) {
    Pipeline::Job& job = JobOf(job_++);
    if (threadIdx.x % kRoleThreads == 0) job.tile = tile;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kLargeMTileRows; i += kRoleThreads) {
      const int row = i + FirstRow() + Lane() / 8 * 8 * kRoleWarps + Lane() % 8;
      job.output_rows[row] = tile.OutputRow(row);
      Shared<Pipeline>()->input_pieces[row] = Tile::InputPiece(problem, job.output_rows[row]);
    }
    __syncwarp();
#pragma unroll 1
    for (int slab = tile.first_slab, end = tile.end_slab; slab < end; ++slab) {
      AwaitStage();
      Request(problem, slab, tile.rows);
      EndStage();
    }
  }

  YOKE_DEVICE void Finish() {
    if (threadIdx.x % kRoleThreads == 0) JobOf(job_).tile.matrix = nullptr;
    AwaitStage();
    EndStage();
    AwaitOwnCopies();
  }

 private:
  YOKE_DEVICE void AwaitStage() const {
    AwaitBarrier(BarriersOf(step_).emptied, 1 - ParityOf(step_));
  }

  // The barrier also waits for the thread's copies.
  YOKE_DEVICE void EndStage() {
    uint64_t& landed = BarriersOf(step_++).landed;
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(SharedAddress(&landed))
                 : "memory");
    Arrive(landed);
  }

  // Each half of the warp copies four of each eight rows.
  YOKE_DEVICE void Request(const GemmProblem& problem, int slab, int rows) const {
    const int piece = Lane() % kRowPieces;
    const int first = Lane() / kRowPieces * 4;
    const bool inside = (slab * kRowPieces + piece) * 8 < problem.matrix.columns;
    const uint4* source =
        static_cast<const uint4*>(problem.input) + (inside ? slab * kRowPieces + piece : 0);
    Pin(source);
    const int target = PieceIndex(first, piece / 4, piece % 4);
#pragma unroll 2
    for (int row = FirstRow(); row < rows; row += 8 * kRoleWarps) {
      const uint4 four = *reinterpret_cast<uint4*>(Shared<Pipeline>()->input_pieces + row + first);
      const uint32_t starts[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        CopyAsync(StageOf(step_) + (target ^ i) + (row + i) * 8, source + starts[i], inside);
      }
    }
  }

  uint32_t step_ = 0;
  uint32_t job_ = 0;
};

// The block's tiles are every gridDim.x-th. Finding an expert's takes three dependent reads, so
// each thread finds one.
YOKE_DEVICE void LoadInputs(const LargeMArgs& args) {
  const auto synchronise = [] { asm volatile("bar.sync 1, %0;" ::"n"(kRoleThreads) : "memory"); };
  Tile* found = Shared<Pipeline>()->found;
  Loader loader;
#pragma unroll 1
  for (uint32_t i = 0, index = blockIdx.x; index < args.tiles();
       index += gridDim.x, i = (i + 1) % kRoleThreads) {
    if (i == 0) {
      const int thread = threadIdx.x % kRoleThreads;
      synchronise();
      found[thread] = FindTile(args, index + thread * gridDim.x);
      synchronise();
    }
    if (found[i].matrix != nullptr) loader.Load(args.problem, found[i]);
  }
  loader.Finish();
}
#endif

}  // namespace yoke::cuda
