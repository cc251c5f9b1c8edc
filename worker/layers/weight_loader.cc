#include "worker/layers/weight_loader.h"

#include <algorithm>

#include "common/arithmetic.h"
#include "kernels/formats/dequantise.h"

namespace yoke {
namespace {

// The weights as one window, which may point into `room`.
Window Join(const Placed& weights, std::vector<std::byte>& room) {
  if (weights.pieces.empty()) return weights.source;
  Window whole = weights.source;
  whole.row_stride_bytes = WeightBytes(whole.type, whole.columns);
  room.resize(whole.bytes());
  whole.data = room.data();
  std::byte* next = room.data();
  for (const Window& piece : weights.pieces) {
    const int64_t row_bytes = WeightBytes(piece.type, piece.columns);
    for (int row = 0; row < piece.rows; ++row) {
      std::copy_n(piece.data + row * piece.row_stride_bytes, row_bytes,
                  next + row * whole.row_stride_bytes);
    }
    next += piece.rows == whole.rows ? row_bytes : piece.bytes();
  }
  return whole;
}

}  // namespace

Matrix WeightLoader::LoadMatrix(const Placed& weights) {
  std::vector<std::byte> room;
  return LoadMatrix(Join(weights, room), memory_ + weights.offset_bytes);
}

Matrix WeightLoader::LoadMatrix(const Window& source, std::byte* destination) {
  if (source.empty()) return {};
  const Matrix matrix = backend_.LoadMatrix(ToHostMatrix(source), destination);
  resident_bytes_ += source.rows * source.row_stride_bytes - source.bytes();
  NoteLoaded(source.bytes());
  return matrix;
}

std::vector<Matrix> WeightLoader::LoadMatrices(std::initializer_list<const Placed*> weights) {
  std::vector<Matrix> matrices;
  for (const Placed* each : weights) {
    if (!each->source.empty()) matrices.push_back(LoadMatrix(*each));
  }
  return matrices;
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
  std::vector<std::byte> room;
  const Window table = Join(weights, room);
  std::vector<float> values(int64_t{table.rows} * table.columns);
  for (int row = 0; row < table.rows; ++row) {
    Dequantise(table.type, table.data + row * table.row_stride_bytes,
               std::span(values).subspan(int64_t{row} * table.columns, table.columns));
  }
  for (float& value : values) value *= scale;
  return Store<float>(values, weights.offset_bytes);
}

const int32_t* WeightLoader::LoadIndices(const Placed& table) {
  if (table.source.empty()) return nullptr;
  return reinterpret_cast<const int32_t*>(Store<std::byte>(
      {table.source.data, static_cast<size_t>(table.source.bytes())}, table.offset_bytes));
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
