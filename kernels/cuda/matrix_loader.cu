#include <algorithm>
#include <cstring>

#include "common/arithmetic.h"
#include "kernels/cuda/matrix_loader.h"
#include "kernels/cuda/planes.cuh"

namespace yoke::cuda {
namespace {

constexpr int64_t kStageBytes = 4 * kMib;
constexpr int kThreads = 128;

struct RepackArgs {
  const uint8_t* blocks;  // `groups` groups in the file's layout.
  int groups;
  Matrix matrix;
  int64_t first_group;
};

template <typename Piece>
YOKE_DEVICE void StoreRecord(const uint8_t* array, int index, int bytes, const uint32_t* words) {
  Piece* record = reinterpret_cast<Piece*>(const_cast<uint8_t*>(array) + index * bytes);
  constexpr int kPerWord = 4 / sizeof(Piece);
#pragma unroll
  for (int i = 0; i < bytes / static_cast<int>(sizeof(Piece)); ++i) {
    record[i] = static_cast<Piece>(words[i / kPerWord] >> i % kPerWord * 8 * sizeof(Piece));
  }
}

__global__ void __launch_bounds__(kThreads) Repack(RepackArgs args) {
  AwaitPrevious();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= args.groups) return;
  formats::WithFormat(args.matrix.type, [&]<typename Format>(Format) {
    if constexpr (!IsFloat(Format::kType)) {
      constexpr PlaneWidths kWidths = kPlaneWidths<Format>;
      constexpr int kBlockBytes = formats::kBlockBytes<Format>;
      const int64_t all_groups = int64_t{args.matrix.rows} * args.matrix.columns / kGroupWeights;
      const Planes planes =
          Planes::Of(args.matrix.data, kWidths, all_groups).Skip(kWidths, args.first_group);
      const int block = index / kBlockGroups<Format>;
      const int group = index % kBlockGroups<Format>;
      const auto bits = Format::ReadGroup(args.blocks + block * kBlockBytes, group);
      StoreRecord<uint32_t>(planes.words, index, kWidths.word_bytes, bits.words);
      StoreRecord<uint8_t>(planes.sides, index, kWidths.side_bytes, &bits.side);
      if (group != 0) return;
      const auto head = Format::ReadHead(args.blocks + block * kBlockBytes);
      StoreRecord<uint8_t>(planes.heads, block, kWidths.head_bytes, head.words);
    }
  });
}

}  // namespace

PlaneWidths PlaneWidthsOf(WeightType type) {
  return formats::WithFormat(type, []<typename Format>(Format) { return kPlaneWidths<Format>; });
}

MatrixLoader::MatrixLoader(Queue& queue) : queue_(queue) {
  constexpr const char* kAction = "allocating buffers for loading";
  queue_.Check(cudaMalloc(&device_stage_, kStageBytes), kAction);
  for (Stage& stage : stages_) {
    queue_.Check(cudaMallocHost(&stage.host, kStageBytes), kAction);
    queue_.Check(cudaEventCreateWithFlags(&stage.drained, cudaEventDisableTiming), kAction);
  }
}

MatrixLoader::~MatrixLoader() {
  for (const Stage& stage : stages_) {
    cudaEventDestroy(stage.drained);
    cudaFreeHost(stage.host);
  }
  cudaFree(device_stage_);
}

Matrix MatrixLoader::Load(const HostMatrix& source, std::byte* destination) {
  constexpr const char* kAction = "loading weights";
  const Matrix matrix = {destination, source.type, source.rows, source.columns};
  const int64_t row_bytes = WeightBytes(source.type, source.columns);
  if (row_bytes == 0) return matrix;
  YOKE_CHECK(row_bytes <= kStageBytes);
  const int row_groups = source.columns / kGroupWeights;
  const int stage_rows = static_cast<int>(kStageBytes / row_bytes);

  for (int first = 0; first < source.rows; first += stage_rows) {
    const int rows = std::min(stage_rows, source.rows - first);
    const Stage& stage = stages_[next_stage_++ % stages_.size()];
    queue_.Check(cudaEventSynchronize(stage.drained), kAction);
    for (int row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(stage.host) + row * row_bytes,
                  source.data + (first + row) * source.row_stride_bytes, row_bytes);
    }
    // Float weights are one plane already.
    void* target = IsFloat(source.type) ? destination + first * row_bytes : device_stage_;
    queue_.Copy(stage.host, target, rows * row_bytes, cudaMemcpyHostToDevice);
    queue_.Check(cudaEventRecord(stage.drained, queue_.stream()), kAction);
    if (IsFloat(source.type)) continue;
    const int groups = rows * row_groups;
    queue_.Launch(
        Repack, {dim3(DivideUp(groups, kThreads)), kThreads},
        {static_cast<const uint8_t*>(device_stage_), groups, matrix, int64_t{first} * row_groups});
    queue_.ForbidOverlap();
  }
  return matrix;
}

}  // namespace yoke::cuda
