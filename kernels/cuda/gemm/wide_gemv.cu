#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/gemm/staged_input.cuh"
#include "kernels/cuda/gemm/wide_gemv.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 1024;
// The loads that a thread has in flight, of weights and of inputs alike.
constexpr int kBatch = 4;

struct WideArgs {
  GemvInput input;
  int first_vector;
  Matrix matrix;
  Sum sum;
};

// The grid is (matrix rows, input rows).
template <typename Format>
__global__ void __launch_bounds__(kThreads) WideGemvKernel(const __grid_constant__ WideArgs args) {
  const Normed& normed = args.input.normed;
  const bool is_normed = args.input.halves == nullptr;
  const int quads = args.matrix.columns / 4;
  const int64_t first_quad = int64_t{args.first_vector + static_cast<int>(blockIdx.y)} * quads;
  const int row_bytes = args.matrix.columns / kGroupWeights * kPlaneWidths<Format>.word_bytes;
  const auto* row = reinterpret_cast<const uint8_t*>(args.matrix.data) + blockIdx.x * row_bytes;
  PrefetchToL2(row, row + row_bytes);
  AwaitPrevious();
  AllowNext();

  float product = 0;
  float squares = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < quads; first += kBatch * kThreads) {
    float4 weights[kBatch] = {};
    float4 values[kBatch] = {};
#pragma unroll
    for (int i = 0, quad = first; i < kBatch; ++i, quad += kThreads) {
      if (quad >= quads) continue;
      weights[i] = LoadFloats<Format>(row, quad);
      values[i] =
          is_normed
              ? reinterpret_cast<const float4*>(normed.rows.data)[first_quad + quad]
              : UnpackHalves(reinterpret_cast<const uint2*>(args.input.halves)[first_quad + quad]);
    }
#pragma unroll
    for (int i = 0, quad = first; i < kBatch; ++i, quad += kThreads) {
      squares = AddDot(squares, values[i], values[i]);
      if (normed.weights != nullptr && quad < quads) {
        values[i] = values[i] * reinterpret_cast<const float4*>(normed.weights)[quad];
      }
      product = AddDot(product, weights[i], values[i]);
    }
  }
  product = ReduceBlock(product, Add());
  if (is_normed && normed.divides) {
    product *= InverseRms(ReduceBlock(squares, Add()), args.matrix.columns, normed.epsilon);
  }
  if (threadIdx.x != 0) return;
  float& out = args.sum.rows.data[int64_t{blockIdx.y} * args.sum.rows.width + blockIdx.x];
  out = fmaf(args.sum.scale * args.matrix.scale, product, args.sum.keep ? out : 0);
}

}  // namespace

void WideGemv(Launcher& launcher, int rows, const GemvInput& input, int first_vector,
              const Matrix& matrix, const Sum& sum) {
  YOKE_CHECK(IsFloat(matrix.type));
  formats::WithFormat(matrix.type, [&]<typename Format>(Format) {
    if constexpr (IsFloat(Format::kType)) {
      launcher.Launch(WideGemvKernel<Format>,
                      {dim3(matrix.rows, rows), kThreads, 0, Cache::kSmallest},
                      {input, first_vector, matrix, sum});
    }
  });
}

}  // namespace yoke::cuda
