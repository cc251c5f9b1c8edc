// What the coordinator, the layouts and the kernels agree on about images.
#pragma once

#include <cstdint>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"

namespace yoke {

inline constexpr int kMaxImages = 100;  // In a prompt.
inline constexpr int kMaxImageTokens = 16384;
inline constexpr int kImageChannels = 3;

// A token stands for a square of patches.
inline constexpr int kTokenSidePatches = 2;
inline constexpr int kTokenPatches = kTokenSidePatches * kTokenSidePatches;

// The room for each of the encoder's heads, and so the widest that it may have.
inline constexpr int kPatchHeadDim = 128;

// The sizes of PatchHeads' memory and of a slot's ImageSpans, in kernels/images.h.
constexpr int64_t PatchHeadsBytes(int patches, int heads) {
  return int64_t{RoundUp(patches, kPageTokens)} * heads * 3 * kPatchHeadDim * 2;
}
inline constexpr int64_t kImageSpansBytes = 16 * (kMaxImages + int64_t{1});

}  // namespace yoke
