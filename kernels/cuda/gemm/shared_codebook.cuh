// An IQ3 codebook in a GEMV's shared memory. Each entry has several copies side by side, so that
// the lanes' random look-ups seldom or never meet in a bank.
#pragma once

#include "kernels/cuda/gemm/gemv_shape.h"
#include "kernels/cuda/primitives.cuh"
#include "kernels/formats/formats.h"

namespace yoke::cuda {

template <typename Format>
class SharedCodebook {
 public:
  YOKE_DEVICE explicit SharedCodebook(const GemvShape& shape)
      : entry_bytes_(EntryBytes(shape)),
        own_copy_(SharedAddress(Shared(Offset(shape))) + (4 * threadIdx.x & (entry_bytes_ - 1))) {}

  // The whole block calls this, and a barrier must follow. It does nothing unless a matrix needs
  // it.
  static YOKE_DEVICE void Stage(const GemvShape& shape) {
    if (Offset(shape) < 0) return;
    constexpr int kMostPieces = kMostCodebookBytes / 16 / kFewestGemvThreads;  // For a thread.
    const int shift = __ffs(EntryBytes(shape) / 16) - 1;
    uint32_t entries[kMostPieces];
#pragma unroll
    for (int i = 0; i < kMostPieces; ++i) {
      entries[i] =
          Format::Codebook()[(i * blockDim.x + threadIdx.x >> shift) % Format::kCodebookSize];
    }
#pragma unroll
    for (int i = 0; i < kMostPieces; ++i) {
      const int piece = i * blockDim.x + threadIdx.x;
      const uint32_t entry = entries[i];
      if (16 * piece < shape.codebook_bytes)
        Shared<uint4>(Offset(shape))[piece] = {entry, entry, entry, entry};
    }
  }

  YOKE_DEVICE uint32_t operator[](uint32_t index) const {
    return Read(own_copy_ + index * entry_bytes_);
  }

  // One instruction picks the byte, and makes an address of it.
  YOKE_DEVICE friend uint32_t LookUpByte(const SharedCodebook& codebook, uint32_t word, int byte) {
    return Read(__dp4a(word, codebook.entry_bytes_ << 8 * byte, codebook.own_copy_));
  }

 private:
  static YOKE_DEVICE int Offset(const GemvShape& shape) {
    return Format::kType == WeightType::kIQ3_XXS ? shape.iq3_xxs_codebook : shape.iq3_s_codebook;
  }
  static YOKE_DEVICE uint32_t EntryBytes(const GemvShape& shape) {
    return static_cast<uint32_t>(shape.codebook_bytes) / Format::kCodebookSize;
  }
  static YOKE_DEVICE uint32_t Read(uint32_t address) {
    return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
  }

  const uint32_t entry_bytes_;
  const uint32_t own_copy_;  // Of the first entry.
};

}  // namespace yoke::cuda
