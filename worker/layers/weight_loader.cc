#include "worker/layers/weight_loader.h"

#include "common/arithmetic.h"

namespace yoke {

Matrix WeightLoader::LoadMatrix(const Placed& weights) {
  constexpr int64_t kMostResidentBytes = 256 * kMib;
  const Window& source = weights.source;
  if (source.empty()) return {};
  const Matrix matrix = backend_.LoadMatrix(
      {source.data, source.row_stride_bytes, source.type, source.rows, source.columns},
      memory_ + weights.offset_bytes);
  resident_bytes_ += source.rows * source.row_stride_bytes;
  if (resident_bytes_ >= kMostResidentBytes) ReleasePages();
  loaded_bytes_ += source.bytes();
  if (progress_) progress_(loaded_bytes_, total_bytes_);
  return matrix;
}

const float* WeightLoader::LoadVector(const Placed& weights, float scale) {
  if (weights.source.empty()) return nullptr;
  std::vector<float> values = ReadFloats(weights.source);
  for (float& value : values) value *= scale;
  return Store<float>(values, weights.offset_bytes);
}

void WeightLoader::Finish() {
  ReleasePages();
  if (progress_) progress_(total_bytes_, total_bytes_);
}

void WeightLoader::ReleasePages() {
  for (const MappedFile& file : files_.mappings) file.ReleasePages();
  resident_bytes_ = 0;
}

}  // namespace yoke
