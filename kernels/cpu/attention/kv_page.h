// One KV head's keys and values in one page, for Ops::FusedAttention.
#pragma once

#include "kernels/cpu/kernels.h"

namespace yoke::cpu {

// Keys are stored transposed, as PageVisit describes, and so are their scales.
class KvPage {
 public:
  struct Halves {
    alignas(64) uint16_t values[2 * kPageTokens * kMaxHeadDim];
  };

  KvPage(const KvLayer& kv, int head_dim, int slot, int page, int kv_head);

  const uint16_t* data() const { return reinterpret_cast<const uint16_t*>(keys_); }

  void Store(const Kernels& kernels, int token, const float* key, const float* value) const;

  // The keys and then the values as float16, which may lie in `room`.
  const uint16_t* Read(const Kernels& kernels, Halves& room) const;

 private:
  struct Codes {
    int8_t* codes;
    uint16_t* scales;
  };
  Codes CodesAt(std::byte* table) const;

  KvType type_;
  ptrdiff_t width_;
  std::byte* keys_;
  std::byte* values_;
};

}  // namespace yoke::cpu
