#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/row_ops.h"
#include "kernels/cuda/wgmma.cuh"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;

#ifdef YOKE_WGMMA
__device__ bool has_wgmma = true;
#else
__device__ bool has_wgmma = false;
#endif

YOKE_DEVICE float4* RowOf(Rows rows, int64_t row) {
  return reinterpret_cast<float4*>(rows.data + row * rows.width);
}

struct EmbedArgs {
  const RowPlace* places;
  TokenTable tokens;
  Matrix table;
  int first_token;
  float scale;
  Rows out;
};

__global__ void __launch_bounds__(kThreads) EmbedRow(EmbedArgs args) {
  AwaitPrevious();
  AllowNext();
  const RowPlace place = args.places[blockIdx.x];
  const int64_t index = int64_t{place.slot} * args.tokens.slot_stride + place.position;
  const int row = place.slot < 0 ? -1 : args.tokens.tokens[index] - args.first_token;
  for (int group = threadIdx.x; group < args.out.width / kGroupWeights; group += kThreads) {
    formats::FloatTile tile = {};
    if (row >= 0 && row < args.table.rows)
      tile = UnpackToFloats(args.table, row, group % (args.table.columns / kGroupWeights));
#pragma unroll
    for (int i = 0; i < kGroupWeights / 4; ++i) {
      const float* w = tile.weights + 4 * i;
      RowOf(args.out, blockIdx.x)[group * 8 + i] = float4{w[0], w[1], w[2], w[3]} * args.scale;
    }
  }
}

struct GatherRowArgs {
  const int32_t* indices;
  Rows input, out;
};

__global__ void __launch_bounds__(kThreads) GatherRow(GatherRowArgs args) {
  AwaitPrevious();
  AllowNext();
  const float* source = args.input.data + int64_t{args.indices[blockIdx.x]} * args.input.width;
  for (int i = threadIdx.x; i < args.input.width; i += kThreads) {
    args.out.data[int64_t{blockIdx.x} * args.out.width + i] = source[i];
  }
}

struct NormaliseArgs {
  Normed input;
  uint2* out;
};

__global__ void __launch_bounds__(kThreads) NormaliseRow(NormaliseArgs args) {
  const int quads = args.input.rows.width / 4;
  const auto* weights = reinterpret_cast<const float4*>(args.input.weights);
  for (int i = threadIdx.x; weights != nullptr && i < quads; i += kThreads)
    PrefetchToL2(weights + i);
  AwaitPrevious();
  AllowNext();
  NormRow(args.input, blockIdx.x, [&](int i, float4 quad) {
    args.out[int64_t{blockIdx.x} * quads + i] = PackActivations(quad);
  });
}

}  // namespace

void Embed(Launcher& launcher, const Batch& batch, const TokenTable& tokens, const Matrix& table,
           int first_token, float scale, Rows out) {
  launcher.Launch(EmbedRow, {dim3(batch.rows), kThreads},
                  {batch.places, tokens, table, first_token, scale, out});
}

void GatherRows(Launcher& launcher, int rows, const int32_t* indices, Rows input, Rows out) {
  launcher.Launch(GatherRow, {dim3(rows), kThreads}, {indices, input, out});
}

void Normalise(Launcher& launcher, int rows, const Normed& input, void* out) {
  launcher.Launch(NormaliseRow, {dim3(rows), kThreads}, {input, static_cast<uint2*>(out)});
}

absl::StatusOr<DeviceTraits> TraitsOfRunningCode() {
  DeviceTraits traits;
  cudaFuncAttributes attributes;
  cudaError_t result = cudaFuncGetAttributes(&attributes, GatherRow);
  if (result == cudaSuccess) {
    result = cudaMemcpyFromSymbol(&traits.has_wgmma, has_wgmma, sizeof(bool));
  }
  if (result != cudaSuccess) return absl::FailedPreconditionError(cudaGetErrorString(result));
  traits.architecture = attributes.ptxVersion;
  return traits;
}

}  // namespace yoke::cuda
