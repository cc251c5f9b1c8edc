// What a slot keeps of its sequence beside the KV cache: recurrent state and ring buffers.
#pragma once

#include "kernels/operands.h"
#include "kernels/portable.h"

namespace yoke {

YOKE_PORTABLE float* RowOf(Rows rows, int64_t row) { return rows.data + row * rows.width; }

// Every row's values from `first` on. The width is then only the distance between rows.
YOKE_PORTABLE Rows ColumnsOf(Rows rows, int first) { return {rows.data + first, rows.width}; }

// One layer's part of every slot's state. It is never cleared: an op at position 0 reads none of
// it.
struct SlotState {
  std::byte* base = nullptr;
  int64_t slot_stride_bytes = 0;

  YOKE_PORTABLE float* Of(int slot) const {
    return reinterpret_cast<float*>(base + slot * slot_stride_bytes);
  }
};

// One row of a batch.
struct BatchRow {
  int index = 0;
  int rows = 0;  // Of the batch.
  const RowPlace* places = nullptr;

  YOKE_PORTABLE RowPlace place() const { return places[index]; }
  // Whether the batch has the same sequence's row at that distance.
  YOKE_PORTABLE bool Reaches(int distance) const {
    const int other = index + distance;
    return other >= 0 && other < rows && places[other].slot == place().slot;
  }
};

// `width` values at each of a sequence's last `length` positions: in `rows` for this batch's, and
// in a ring buffer for earlier ones. rowwise::SaveHistory moves them there once the batch has read
// the ring.
struct History {
  Rows rows;
  int width = 0;
  int length = 0;
  SlotState ring;

  YOKE_PORTABLE float* InRing(int slot, int position) const {
    return ring.Of(slot) + int64_t{position % length} * width;
  }

  // The values `back` positions before the row's, which is less than `length` and at most its own.
  YOKE_PORTABLE const float* At(const BatchRow& row, int back) const {
    if (row.Reaches(-back)) return RowOf(rows, row.index - back);
    return InRing(row.place().slot, row.place().position - back);
  }
};

}  // namespace yoke
