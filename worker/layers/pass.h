// What the layers share during one pass through the model.
#pragma once

#include "kernels/backend.h"
#include "worker/collectives/collectives.h"

namespace yoke {

// The memory at `offset_bytes` in `buffer`.
template <typename T>
T* At(const Buffer& buffer, int64_t offset_bytes) {
  return reinterpret_cast<T*>(buffer.get() + offset_bytes);
}

struct Pass {
  Backend& backend;
  Collectives* collectives = nullptr;  // Null if this is the only rank.
  int rank = 0;
  Batch batch;
  TokenTable tokens;
  KvLayer kv;     // With `base` at the start of the first page.
  Rows residual;  // Equal on all ranks between blocks.
  float* qkv = nullptr;

  // Every block ends in one sum over the ranks. Only rank 0 keeps the residual in its term, so that
  // sum is also the residual addition. A block puts its share's output into Term(), or calls
  // AddNothing() if its share is empty, and then calls SumOverRanks().
  Sum Term(float scale) const { return {residual, rank == 0, scale}; }

  void AddNothing() const {
    if (rank != 0) ClearResidual();
  }

  void SumOverRanks() const {
    if (collectives != nullptr) collectives->Sum(residual.data, ResidualFloats());
  }

  void ClearResidual() const {
    backend.Clear(residual.data, ResidualFloats() * int64_t{sizeof(float)});
  }

  int64_t ResidualFloats() const { return int64_t{batch.rows} * residual.width; }
};

}  // namespace yoke
