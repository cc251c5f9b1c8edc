#include "kernels/cuda/gemm/matrix_loader.h"

#include <algorithm>
#include <cstring>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/repack.h"

namespace yoke::cuda {
namespace {

constexpr int64_t kStageBytes = 4 * kMib;

}  // namespace

MatrixLoader::MatrixLoader(Launcher& launcher) : launcher_(launcher) {
  constexpr const char* kAction = "allocating buffers for loading";
  for (Stage& stage : stages_) {
    launcher_.Check(cudaMallocHost(&stage.host, kStageBytes), kAction);
    launcher_.Check(cudaEventCreateWithFlags(&stage.drained, cudaEventDisableTiming), kAction);
  }
}

MatrixLoader::~MatrixLoader() {
  for (const Stage& stage : stages_) {
    cudaEventDestroy(stage.drained);
    cudaFreeHost(stage.host);
  }
}

Matrix MatrixLoader::Load(const HostMatrix& source, std::byte* destination) {
  constexpr const char* kAction = "loading weights";
  const Matrix matrix = {destination, source.type, source.rows, source.columns};
  const int64_t row_bytes = WeightBytes(source.type, source.columns);
  if (row_bytes == 0) return matrix;
  YOKE_CHECK(row_bytes <= kStageBytes);
  const int stage_rows = static_cast<int>(kStageBytes / row_bytes);

  for (int first = 0; first < source.rows; first += stage_rows) {
    const int rows = std::min(stage_rows, source.rows - first);
    const Stage& stage = stages_[next_stage_++ % stages_.size()];
    launcher_.Check(cudaEventSynchronize(stage.drained), kAction);
    for (int row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(stage.host) + row * row_bytes,
                  source.data + (first + row) * source.row_stride_bytes, row_bytes);
    }
    RepackRows(launcher_, stage.host, matrix, first, rows);
    launcher_.Check(cudaEventRecord(stage.drained, launcher_.stream()), kAction);
  }
  return matrix;
}

}  // namespace yoke::cuda
