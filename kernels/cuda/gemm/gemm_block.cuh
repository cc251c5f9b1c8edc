// What the small-M and the large-M GEMM share: their tiles, and how results are written.
#pragma once

#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/gemm/scaled_quad.cuh"
#include "kernels/cuda/gemm/slab_weights.cuh"

namespace yoke::cuda {

// The matrix and the rows of one tile. In a batched GEMM, `blockIdx.z` is the matrix.
struct TileWork {
  const std::byte* matrix = nullptr;  // Null if the block has nothing to do.
  const int32_t* pairs = nullptr;     // Null unless the GEMM is grouped.
  int first = 0;
  int rows = 0;

  YOKE_DEVICE TileWork(const GemmProblem& problem, int tile_rows, int index = blockIdx.y) {
    if (problem.slots == nullptr) {
      matrix = problem.matrix.data + blockIdx.z * problem.batch_stride_bytes;
      first = index * tile_rows;
      rows = min(tile_rows, problem.rows - first);
      return;
    }
    const PairsByExpert& groups = problem.groups;
    const ExpertTile tile = groups.tiles[index];
    if (index >= groups.counts[groups.experts]) return;
    if (tile.expert < problem.first_expert || tile.expert >= problem.end_expert) return;
    const std::byte* slot = problem.slots[tile.expert];
    rows = min(tile_rows, groups.counts[tile.expert] - tile.first);
    pairs = groups.pairs + tile.expert * groups.rows + tile.first;
    if (slot != nullptr) matrix = slot + problem.slot_offset_bytes;
  }

  // Where the tile's row `i` goes, or its last row if `i` is past that.
  YOKE_DEVICE int ClampedRow(int i) const {
    i = min(i, rows - 1);
    return pairs != nullptr ? __ldcg(pairs + i) : first + i;
  }

  // Likewise, but -1 past the last.
  YOKE_DEVICE int OutputRow(int i) const { return i < rows ? ClampedRow(i) : -1; }
};

// Exact below a million rows, and quicker than dividing integers.
YOKE_DEVICE uint32_t InputRow(const GemmProblem& problem, int output_row) {
  return blockIdx.z * problem.rows +
         __float2uint_rz(__fdividef(static_cast<float>(output_row) + 0.5F,
                                    static_cast<float>(problem.pairs_per_input_row)));
}

// A lane's results for 8 input rows: [pair of matrix rows][C operand].
using Results = float[2][4];

// Multiplies each lane's 8 weights in `a` by `x`, the lane's 8 values of input row g.
template <typename Sums>
YOKE_DEVICE void MultiplyEight(const QuarterSlab& a, uint4 x, Sums (&results)[2]) {
  Mma(results[0], a[0][0], x.x, x.y);
  Mma(results[1], a[1][0], x.x, x.y);
  Mma(results[0], a[0][1], x.z, x.w);
  Mma(results[1], a[1][1], x.z, x.w);
}

// Results leave through shared memory, where an input row's 32 results are 8 float4s, in an order
// that is free of bank conflicts.
YOKE_DEVICE int ResultIndex(int row, int quad) { return row * 8 + (quad ^ (row & 6)); }

YOKE_DEVICE void StageResults(const Results& results, int first_row, float4* staged) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    staged[ResultIndex(first_row + 2 * LaneColumn() + i, LaneRow())] = {
        results[0][i], results[0][i + 2], results[1][i], results[1][i + 2]};
  }
}

// The output of block `blockIdx.y`, with its own expert's scale and biases.
YOKE_DEVICE GemmOutput OutputOf(const GemmProblem& problem) {
  GemmOutput out = problem.out;
  out.weight_scale = problem.scales != nullptr
                         ? problem.scales[problem.groups.tiles[blockIdx.y].expert]
                         : problem.matrix.scale;
  out.data = static_cast<float*>(out.data) + blockIdx.z * problem.matrix.rows;
  if (out.biases != nullptr)
    out.biases += problem.groups.tiles[blockIdx.y].expert * problem.bias_stride;
  return out;
}

// Four consecutive elements in each row of the output. Reading and writing are apart so that a
// caller can have several reads in flight.
class OutputQuad {
 public:
  YOKE_DEVICE OutputQuad(const GemmOutput& out, int column, int width)
      : out_(out), column_(column), count_(min(4, width - column)) {
    whole_ = count_ == 4 && out.row_stride % 4 == 0 &&
             reinterpret_cast<uintptr_t>(out.data) % sizeof(float4) == 0;
    if (out.biases != nullptr && count_ > 0)
      biases_ = *reinterpret_cast<const float4*>(out.biases + column);
  }

  YOKE_DEVICE float4 Read(int row) const {
    if (row < 0 || !whole_) return {};
    if (out_.epilogue == Epilogue::kGate) return UnpackHalves(*At<uint2, half>(row));
    return out_.epilogue == Epilogue::kSum && out_.keep ? *At<float4, float>(row) : float4{};
  }

  YOKE_DEVICE void Write(int row, float4 old, float4 product) const {
    if (row < 0 || count_ <= 0) return;
    product = product * out_.weight_scale + biases_;
    const SwiGluForm& form = out_.activation;
    if (out_.epilogue == Epilogue::kGateUp) {  // Two gates, and then their ups.
      static_cast<uint32_t*>(out_.data)[int64_t{row} * (out_.row_stride / 2) + column_ / 4] =
          PackHalves(Saturate(Gated(product.x, product.z, form)),
                     Saturate(Gated(product.y, product.w, form)));
    } else if (out_.epilogue == Epilogue::kScaledQuads) {
      const ScaledQuad quad = ScaledQuad::Of(product);
      *At<uint2, half>(row) = quad.halves;
      out_.exponents[Index(row) >> 2] = quad.exponent;
    } else if (out_.epilogue != Epilogue::kSum) {  // Operands have whole groups.
      if (out_.epilogue == Epilogue::kGate) {
        product = {Gated(old.x, product.x, form), Gated(old.y, product.y, form),
                   Gated(old.z, product.z, form), Gated(old.w, product.w, form)};
      }
      *At<uint2, half>(row) = PackActivations(product);
    } else if (whole_) {
      *At<float4, float>(row) = old + product * out_.scale;
    } else {
      float* element = At<float, float>(row);
#pragma unroll 1
      for (int i = 0; i < count_; ++i, product = {product.y, product.z, product.w, 0}) {
        element[i] = (out_.keep ? element[i] : 0) + product.x * out_.scale;
      }
    }
  }

 private:
  YOKE_DEVICE int64_t Index(int row) const { return int64_t{row} * out_.row_stride + column_; }

  template <typename Access, typename Element>
  YOKE_DEVICE Access* At(int row) const {
    return reinterpret_cast<Access*>(static_cast<Element*>(out_.data) + Index(row));
  }

  const GemmOutput out_;
  const int column_;
  const int count_;
  bool whole_;
  float4 biases_ = {};
};

}  // namespace yoke::cuda
