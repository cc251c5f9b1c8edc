// Turns the 8-bit codes of keys and values back into float16.
#pragma once

#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

YOKE_DEVICE uint4 ExpandEight(uint2 codes, half2 scale) {
  // A byte under 0x64 is the float16 1024 + byte.
  const auto pair = [scale](uint32_t four, uint32_t selector) {
    const half2 biased = AsHalves(__byte_perm(four ^ 0x80808080U, 0x64646464U, selector));
    return Bits(__hmul2(__hsub2(biased, AsHalves(0x64806480U)), scale));
  };
  return {pair(codes.x, 0x4140), pair(codes.x, 0x4342), pair(codes.y, 0x4140),
          pair(codes.y, 0x4342)};
}

// Sixteen codes on their way into two pieces of shared memory. The codes land in the first piece
// and their scale in the second, so the thread that asked for them expands them where they lie.
struct SixteenCodes {
  uint4* low;
  uint4* high;
  const uint16_t* scale;

  YOKE_DEVICE void Request(const void* codes, bool present = true) const {
    CopyAsync(low, codes, present);
    CopyAsync(high, scale - PlaceOfScale(), present);
  }

  // Follows AwaitOwnCopies.
  YOKE_DEVICE void Expand() const {
    const uint4 codes = *low;
    const uint4 scales = *high;
    const int place = PlaceOfScale();
    const uint32_t two =
        place < 4 ? (place < 2 ? scales.x : scales.y) : (place < 6 ? scales.z : scales.w);
    const half2 factor = AsHalves(__byte_perm(two, 0, place % 2 == 0 ? 0x1010 : 0x3232));
    *low = ExpandEight({codes.x, codes.y}, factor);
    *high = ExpandEight({codes.z, codes.w}, factor);
  }

  YOKE_DEVICE int PlaceOfScale() const { return reinterpret_cast<uintptr_t>(scale) % 16 / 2; }
};

}  // namespace yoke::cuda
