#include "worker/runner/weight_loader.h"

#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/formats/dequantise.h"

namespace yoke {
namespace {

// The weights as one view, which may point into `room`.
TensorView Join(const WeightSource& source, std::vector<std::byte>& room) {
  if (source.pieces.empty()) return source.whole;
  TensorView whole = source.whole;
  whole.row_stride_bytes = WeightBytes(whole.type, whole.columns);
  room.resize(whole.bytes());
  whole.data = room.data();
  std::byte* next = room.data();
  for (const TensorView& piece : source.pieces) {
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

void WeightLoader::Load(const WeightsLayout& layout, std::byte* device, std::byte* host) {
  for (const WeightLoad& load : layout.loads) {
    std::vector<std::byte> room;
    const TensorView source = Join(load.source, room);
    switch (load.form) {
      case WeightLoad::Form::kMatrix:
        LoadMatrix(source, device + load.offset_bytes);
        break;
      case WeightLoad::Form::kHostMatrix:
        LoadMatrix(source, host + load.offset_bytes);
        break;
      case WeightLoad::Form::kFloats:
        LoadFloats(source, load.scale, device + load.offset_bytes);
        break;
      case WeightLoad::Form::kIntegers:
        backend_.CopyIn(source.data, device + load.offset_bytes, source.bytes());
        break;
    }
  }
  for (const ExpertShard& shard : layout.experts) LoadExperts(shard, device);
  LoadExperts(layout.draft_experts, device);
}

void WeightLoader::LoadMatrix(const TensorView& source, std::byte* destination) {
  backend_.LoadMatrix(ToHostMatrix(source), destination);
  resident_bytes_ += source.rows * source.row_stride_bytes - source.bytes();
  NoteLoaded(source.bytes());
}

void WeightLoader::LoadFloats(const TensorView& source, float scale, std::byte* destination) {
  std::vector<float> values(int64_t{source.rows} * source.columns);
  for (int row = 0; row < source.rows; ++row) {
    Dequantise(source.type, source.data + row * source.row_stride_bytes,
               std::span(values).subspan(int64_t{row} * source.columns, source.columns));
  }
  for (float& value : values) value *= scale;
  backend_.CopyIn(values.data(), destination, std::ssize(values) * int64_t{sizeof(float)});
}

void WeightLoader::LoadExperts(const ExpertShard& shard, std::byte* device) {
  if (shard.table.empty()) return;
  std::vector<const std::byte*> table(shard.all.size());
  std::byte* slot = device + shard.slots_offset_bytes;
  for (int id = shard.held.begin; id < shard.held.end; ++id, slot += shard.slot.bytes) {
    const FfnWeights expert = shard.all[id].Cut(shard.columns);
    LoadMatrix(expert.gate, slot + shard.slot.gate.offset_bytes);
    LoadMatrix(expert.up, slot + shard.slot.up.offset_bytes);
    LoadMatrix(expert.down, slot + shard.slot.down.offset_bytes);
    table[id] = slot;
  }
  backend_.CopyIn(static_cast<const void*>(table.data()), device + shard.table.offset_bytes,
                  std::ssize(table) * int64_t{sizeof(void*)});
}

void WeightLoader::NoteLoaded(int64_t bytes) {
  constexpr int64_t kMostResidentBytes = 256 * kMib;
  resident_bytes_ += bytes;
  if (resident_bytes_ >= kMostResidentBytes) ReleasePages();
  loaded_bytes_ += bytes;
  if (progress_) progress_(std::min(loaded_bytes_, total_bytes_), total_bytes_);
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
