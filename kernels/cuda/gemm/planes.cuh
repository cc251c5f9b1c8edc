// Reads and writes matrices in the layout that plane_widths.h describes.
#pragma once

#include "kernels/cuda/gemm/plane_widths.h"
#include "kernels/cuda/primitives.cuh"
#include "kernels/formats/formats.h"
#include "kernels/operands.h"

namespace yoke::cuda {

using formats::kBlockGroups;

template <typename Format>
inline constexpr PlaneWidths kPlaneWidths = {
    .word_bytes = Format::Group::kWords * 4,
    .side_bytes = Format::Group::kSideBytes,
    .head_bytes = Format::Head::kBytes,
    .block_shift = std::countr_zero(static_cast<unsigned>(kBlockGroups<Format>)),
};

// The start of the same group in each plane.
struct Planes {
  const uint8_t* words;
  const uint8_t* sides;
  const uint8_t* heads;

  // Of a whole matrix with `groups` groups.
  static YOKE_DEVICE Planes Of(const void* matrix, PlaneWidths widths, int64_t groups) {
    const auto* words = static_cast<const uint8_t*>(matrix);
    const uint8_t* sides = words + groups * widths.word_bytes;
    return {words, sides, sides + groups * widths.side_bytes};
  }

  // `groups` must fill whole blocks.
  template <typename Count>
  YOKE_DEVICE Planes Skip(PlaneWidths widths, Count groups) const {
    return {words + groups * widths.word_bytes, sides + groups * widths.side_bytes,
            heads + (groups >> widths.block_shift) * widths.head_bytes};
  }
};

// Loads element `index` of an array of `kBytes`-byte records, in the widest pieces that stay
// aligned. What is read `kOnce` is the first to leave the caches.
template <int kBytes, bool kOnce = false>
YOKE_DEVICE void LoadRecord(const uint8_t* array, uint32_t index, uint32_t* words) {
  const uint8_t* record = array + uint64_t{index} * kBytes;
  const auto read = [record]<typename Piece>(Piece, int i) {
    const Piece* piece = reinterpret_cast<const Piece*>(record) + i;
    return kOnce ? __ldcs(piece) : *piece;
  };
  if constexpr (kBytes % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kBytes / 16; ++i) {
      const uint4 piece = read(uint4{}, i);
      words[4 * i] = piece.x, words[4 * i + 1] = piece.y;
      words[4 * i + 2] = piece.z, words[4 * i + 3] = piece.w;
    }
  } else if constexpr (kBytes % 8 == 0) {
#pragma unroll
    for (int i = 0; i < kBytes / 8; ++i) {
      const uint2 piece = read(uint2{}, i);
      words[2 * i] = piece.x, words[2 * i + 1] = piece.y;
    }
  } else if constexpr (kBytes % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kBytes / 4; ++i) words[i] = read(uint32_t{}, i);
  } else if constexpr (kBytes == 6) {
    words[0] = read(uint16_t{}, 0) | uint32_t{read(uint16_t{}, 1)} << 16;
    words[1] = read(uint16_t{}, 2);
  } else if constexpr (kBytes == 2) {
    words[0] = read(uint16_t{}, 0);
  } else {
    static_assert(kBytes == 1);
    words[0] = read(uint8_t{}, 0);
  }
}

// One group's bits, still packed.
template <typename Format>
struct PackedGroup {
  typename Format::Group bits;
  typename Format::Head head;

  // `index` counts groups from `planes`, which must start a block.
  template <bool kOnce = false>
  static YOKE_DEVICE PackedGroup Load(const Planes& planes, uint32_t index) {
    PackedGroup group = {};
    LoadRecord<Format::Group::kWords * 4, kOnce>(planes.words, index, group.bits.words);
    LoadRecord<Format::Group::kSideBytes, kOnce>(planes.sides, index, &group.bits.side);
    LoadRecord<Format::Head::kBytes, kOnce>(planes.heads, index / kBlockGroups<Format>,
                                            group.head.words);
    return group;
  }

  // `group` is the group's number in its row. An IQ3 format may take a copy of its codebook.
  template <typename... Codebook>
  YOKE_DEVICE auto Unpack(uint32_t group, Codebook... codebook) const {
    return Format::Unpack(bits, head, static_cast<int>(group % kBlockGroups<Format>), codebook...);
  }
};

// Weights 4 * quad to 4 * quad + 3 of a float format.
template <typename Format>
YOKE_DEVICE float4 LoadFloats(const uint8_t* weights, uint32_t quad) {
  if constexpr (Format::kType == WeightType::kF32) {
    return reinterpret_cast<const float4*>(weights)[quad];
  } else if constexpr (Format::kType == WeightType::kF16) {
    return UnpackHalves(reinterpret_cast<const uint2*>(weights)[quad]);
  } else if constexpr (Format::kType == WeightType::kF8_E4M3) {
    return UnpackHalves(formats::E4m3ToHalves(reinterpret_cast<const uint32_t*>(weights)[quad]));
  } else {
    static_assert(Format::kType == WeightType::kBF16);
    const uint2 bits = reinterpret_cast<const uint2*>(weights)[quad];
    return {__uint_as_float(bits.x << 16), __uint_as_float(bits.x & 0xFFFF0000U),
            __uint_as_float(bits.y << 16), __uint_as_float(bits.y & 0xFFFF0000U)};
  }
}

// Any format's weights as floats, for kernels where unpacking is a small part of the work.
YOKE_DEVICE formats::FloatTile UnpackToFloats(const Matrix& matrix, int row, int group) {
  return formats::WithFormat(matrix.type, [&]<typename Format>(Format) {
    const int64_t groups = matrix.columns / kGroupWeights;
    const Planes planes = Planes::Of(matrix.data, kPlaneWidths<Format>, matrix.rows * groups)
                              .Skip(kPlaneWidths<Format>, row * groups);
    const auto tile = PackedGroup<Format>::Load(planes, group).Unpack(group);
    formats::FloatTile floats;
#pragma unroll
    for (int i = 0; i < kGroupWeights; ++i)
      floats.weights[i] = formats::TileWeight<Format>(tile, i);
    return floats;
  });
}

}  // namespace yoke::cuda
