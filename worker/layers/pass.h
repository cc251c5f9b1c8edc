// What the layers share during one pass through the model.
#pragma once

#include "kernels/backend.h"
#include "worker/layers/relay.h"

namespace yoke {

class ExpertTiers;

// The memory at `offset_bytes` in `buffer`.
template <typename T>
T* At(const Buffer& buffer, int64_t offset_bytes) {
  return reinterpret_cast<T*>(buffer.get() + offset_bytes);
}

struct Pass {
  Backend& backend;
  Relay& relay;
  Batch batch;
  TokenTable tokens;
  KvLayer kv;  // With `base` at the start of the first page.
  Rows residual;
  float* qkv = nullptr;
  ExpertTiers* tiers = nullptr;  // Null if all experts are on the device.
};

}  // namespace yoke
