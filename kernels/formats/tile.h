// What a weight format must say, and the forms that its weights unpack into.
//
// A block of a quantised format is taken apart, with no bit added or lost, into one Group for each
// 32 weights and one Head that they share. The GPU stores those parts as separate arrays, which
// gives aligned, wide reads at the file's size. A format is a struct with:
//
//   static constexpr WeightType kType;
//   static constexpr TileForm kForm;
//   using Group = GroupBits<words, side bytes>;
//   using Head = HeadBits<bytes>;
//   static Group ReadGroup(const uint8_t* block, int group);
//   static Head ReadHead(const uint8_t* block);
//   static Tile Unpack(const Group& bits, const Head& head, int group);
//
// Unpack is the GPU's inner loop, so the Read functions arrange the bits as it wants them.
// A float format has no head, and unpacks into a FloatTile.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "common/base/weight_type.h"
#include "kernels/portable.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace yoke::formats {

template <int kWordCount, int kSideByteCount = 0>
struct GroupBits {
  static constexpr int kWords = kWordCount;
  static constexpr int kSideBytes = kSideByteCount;  // 0, 1 or 2.
  uint32_t words[kWords];
  uint32_t side;
};

template <int kByteCount>
struct HeadBits {
  static constexpr int kBytes = kByteCount;  // 0, 1, 2, 4, 6 or 8: the low bytes of `words`.
  uint32_t words[2];
};

struct TileForm {
  bool is_signed = false;    // Codes are -128..127, and otherwise 0..127.
  bool has_offset = false;   // Otherwise `offset` is 0.
  bool split_scale = false;  // Otherwise both halves have one scale and one offset.
};

// Weight i is scale[i / 16] * (byte i of codes) + offset[i / 16].
struct Tile {
  uint32_t codes[8];
  float scale[2];
  float offset[2];
};

struct FloatTile {
  float weights[kGroupWeights];
};

// The little-endian word of `kBytes` bytes at any address.
template <int kBytes = 4>
YOKE_PORTABLE uint32_t ReadWord(const uint8_t* bytes) {
  uint32_t word = 0;
  memcpy(&word, bytes, kBytes);
  return word;
}

// `count` bits of a 64-bit value, from bit `first`.
YOKE_PORTABLE uint32_t BitField(uint32_t low, uint32_t high, int first, int count) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> first) & ((1U << count) - 1);
}

// The GPU's `prmt`. Nibble i of `selectors` picks byte i of the result from `table` by its low
// three bits. Its top bit replaces that byte with eight copies of the byte's sign.
YOKE_PORTABLE uint32_t PermuteBytes(uint64_t table, uint32_t selectors) {
  uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(result)
      : "r"(static_cast<uint32_t>(table)), "r"(static_cast<uint32_t>(table >> 32)), "r"(selectors));
#else
  for (int i = 0; i < 4; ++i) {
    const uint32_t selector = selectors >> 4 * i;
    const auto byte = static_cast<uint32_t>(table >> 8 * (selector & 7)) & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
#endif
  return result;
}

// The float16 in the low half of `bits`.
YOKE_PORTABLE float HalfToFloat(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
#else
  const uint32_t sign = (bits & 0x8000U) << 16;
  const uint32_t magnitude = (bits & 0x7FFFU) << 13;
  if (magnitude >= 0x0F800000U) return std::bit_cast<float>(sign | 0x7F800000U | magnitude);
  // Adding to the exponent, unlike multiplying, never meets a slow subnormal float.
  const float value = magnitude >= 0x00800000U ? std::bit_cast<float>(magnitude + 0x38000000U)
                                               : static_cast<float>(bits & 0x3FFU) * 0x1p-24F;
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(value));
#endif
}

// 16 bytes whose low nibbles are codes 0..15 and whose high nibbles are codes 16..31.
YOKE_PORTABLE void UnpackNibbles(const uint32_t* words, uint32_t (&codes)[8]) {
  YOKE_UNROLL
  for (int i = 0; i < 4; ++i) {
    codes[i] = words[i] & 0x0F0F0F0FU;
    codes[i + 4] = words[i] >> 4 & 0x0F0F0F0FU;
  }
}

// A word for each half of a group, whose byte j holds codes j, 4 + j, 8 + j and 12 + j.
YOKE_PORTABLE void UnpackPairs(const uint32_t* words, uint32_t (&codes)[8]) {
  YOKE_UNROLL
  for (int i = 0; i < 8; ++i) codes[i] = words[i / 4] >> i % 4 * 2 & 0x03030303U;
}

// Sets bit `kBit` of code 4i + j from bit i of byte j of `plane`.
template <int kBit>
YOKE_PORTABLE void AddBitPlane(uint32_t plane, uint32_t (&codes)[8]) {
  YOKE_UNROLL
  for (int i = 0; i < 8; ++i) codes[i] |= std::rotl(plane, kBit - i) & 0x01010101U << kBit;
}

// Moves each of the low four bits to the bottom of a byte.
YOKE_PORTABLE uint32_t SpreadBits(uint32_t bits) { return (bits & 15) * 0x00204081U & 0x01010101U; }

// Gives both halves of a tile one scale and one offset.
YOKE_PORTABLE void SetScale(Tile& tile, float scale, float offset = 0) {
  tile.scale[0] = tile.scale[1] = scale;
  tile.offset[0] = tile.offset[1] = offset;
}

}  // namespace yoke::formats
