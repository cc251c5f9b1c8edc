// Writes the results of the large-M GEMM straight from the accumulators.
#pragma once

#include "kernels/cuda/gemm/large_m_tile.cuh"

namespace yoke::cuda {

// A lane has four consecutive products of each of 32 rows.
inline constexpr int kLaneQuads = 2 * kLargeMEights;
inline constexpr uint32_t kAllQuads = 0xFFFFFFFFU;

YOKE_DEVICE int RowOfQuad(int quad) { return quad / 2 * 8 + 2 * LaneColumn() + quad % 2; }

YOKE_DEVICE float4 QuadOf(const TileResults& results, int quad) {
  const Results& eight = results[quad / 2];
  const int i = quad % 2;
  return {eight[0][i], eight[0][i + 2], eight[1][i], eight[1][i + 2]};
}

YOKE_DEVICE float WeightScale(const LargeMArgs& args, int part, int expert) {
  const GemmProblem& problem = args.problem;
  return problem.scales != nullptr ? problem.scales[expert] : args.parts[part].matrix.scale;
}

YOKE_DEVICE GemmOutput FinalOutput(const LargeMArgs& args, int part, int expert) {
  const GemmProblem& problem = args.problem;
  GemmOutput out = problem.out;
  out.weight_scale = WeightScale(args, part, expert);
  if (out.biases != nullptr) out.biases += expert * problem.bias_stride;
  out.data = static_cast<float*>(out.data) + args.parts[part].first_output +
             blockIdx.z * problem.matrix.rows;
  return out;
}

YOKE_DEVICE float* SplitSums(const LargeMArgs& args, int part, int split) {
  const GemmProblem& problem = args.problem;
  const int64_t first_row = int64_t{split} * problem.rows;
  return problem.split_sums.data() + first_row * args.split_width + args.parts[part].first_sum;
}

template <Epilogue kEpilogue, typename OutputRow>
YOKE_DEVICE void WriteQuads(GemmOutput output, int column, int width, int rows, uint32_t quads,
                            OutputRow output_row, const TileResults& results) {
  constexpr int kBatch = 8;  // Reads in flight.
  output.epilogue = kEpilogue;
  const OutputQuad out(output, column, width);
#pragma unroll
  for (int first = 0; first < kLaneQuads; first += kBatch) {
    if (first * 4 >= rows) break;
    int targets[kBatch];
    float4 old[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = RowOfQuad(first + i);
      const int target = output_row(row);
      targets[i] = row < rows && (quads >> (first + i) & 1) != 0 ? target : -1;
      old[i] = out.Read(targets[i]);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) out.Write(targets[i], old[i], QuadOf(results, first + i));
  }
}

// Writes `gain` times those of the lane's quads that have their bit in `quads`. output_row(i)
// stands in for Tile::OutputRow.
template <typename OutputRow>
YOKE_DEVICE void WriteTile(const LargeMArgs& args, const Tile& tile, float gain, uint32_t quads,
                           OutputRow output_row, const TileResults& results) {
  GemmOutput out = args.shape.splits == 1
                       ? FinalOutput(args, tile.part, tile.expert)
                       : GemmOutput{SplitSums(args, tile.part, tile.split), args.split_width};
  out.weight_scale *= gain;
  const int column = tile.first_column + Warp() * kWarpRows + 4 * LaneRow();
  const int width = args.parts[tile.part].products;
  const int rows = tile.rows;
  switch (out.epilogue) {
#define YOKE_CASE(epilogue) \
  case epilogue:            \
    return WriteQuads<epilogue>(out, column, width, rows, quads, output_row, results)
    YOKE_CASE(Epilogue::kSum);
    YOKE_CASE(Epilogue::kHalves);
    YOKE_CASE(Epilogue::kGate);
    YOKE_CASE(Epilogue::kGateUp);
    YOKE_CASE(Epilogue::kScaledQuads);
#undef YOKE_CASE
  }
}

}  // namespace yoke::cuda
