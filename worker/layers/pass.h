// What the layers share during one pass through the model.
#pragma once

#include "common/architectures/layer_layout.h"
#include "kernels/backend.h"
#include "kernels/history.h"
#include "kernels/images.h"
#include "worker/layers/relay.h"

namespace yoke {

class ExpertTiers;

// The memory at `offset_bytes` in `buffer`.
template <typename T>
T* At(const Buffer& buffer, int64_t offset_bytes) {
  return reinterpret_cast<T*>(buffer.get() + offset_bytes);
}

// Hands out working rows. It is passed by value, so a callee's rows are free again on return.
// SharePlacer says how many each block takes.
class Workspace {
 public:
  Workspace(int rows, Rows memory) : rows_(rows), rest_(memory) {}

  Rows Take(int width) {
    const Rows taken = {rest_.data, WorkingWidth(width)};
    YOKE_CHECK(taken.width <= rest_.width);
    rest_ = {rest_.data + int64_t{rows_} * taken.width, rest_.width - taken.width};
    return taken;
  }

  // Room for some of the rows, which overlaps that of no others.
  Workspace For(int first_row, int rows) const {
    return {rows, {RowOf(rest_, first_row), rest_.width}};
  }

 private:
  int rows_;
  Rows rest_;
};

struct Pass {
  Backend& backend;
  Relay& relay;
  Batch batch;
  TokenTable tokens;
  KvLayer kv;       // With `base` at the start of the first page,
  SlotState state;  // and of the first slot's state.
  Rows residual;
  Workspace working;
  Rows looked_up;                // What Model::LookUp gave.
  ExpertTiers* tiers = nullptr;  // Null if all experts are on the device.
  ImageSpans images;
  bool only_stores = false;  // A mixer may stop once later positions have what they need.

  KvLayer KvAt(int64_t offset_bytes) const {
    KvLayer layer = kv;
    layer.base += offset_bytes;
    return layer;
  }
  SlotState StateAt(int64_t offset_bytes) const {
    return {state.base + offset_bytes, state.slot_stride_bytes};
  }
  History HistoryOf(const HistoryShare& share, Rows rows) const {
    return {rows, share.width, share.length, StateAt(share.offset_bytes)};
  }

  // Follows the last op that reads `history`.
  void Remember(const History& history) const;
};

}  // namespace yoke
