#include "worker/layers/weight_loader.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace yoke {

Matrix WeightLoader::LoadMatrix(const Window& source, std::byte* destination) {
  if (source.empty()) return {};
  const Matrix matrix = backend_.LoadMatrix(ToHostMatrix(source), destination);
  resident_bytes_ += source.rows * source.row_stride_bytes - source.bytes();
  NoteLoaded(source.bytes());
  return matrix;
}

void WeightLoader::NoteLoaded(int64_t bytes) {
  constexpr int64_t kMostResidentBytes = 256 * kMib;
  resident_bytes_ += bytes;
  if (resident_bytes_ >= kMostResidentBytes) ReleasePages();
  loaded_bytes_ += bytes;
  if (progress_) progress_(std::min(loaded_bytes_, total_bytes_), total_bytes_);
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
