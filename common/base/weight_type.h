// The formats that weights are stored in.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

// X(name, GGUF type id, weights in a block, bytes of a block). Each name has a struct in
// kernels/formats that says how to unpack it.
#define YOKE_WEIGHT_TYPES(X) \
  X(F32, 0, 1, 4)            \
  X(F16, 1, 1, 2)            \
  X(BF16, 30, 1, 2)          \
  X(F8_E4M3, 43, 1, 1)       \
  X(Q2_0, 42, 64, 18)        \
  X(Q4_0, 2, 32, 18)         \
  X(Q4_1, 3, 32, 20)         \
  X(Q5_0, 6, 32, 22)         \
  X(Q5_1, 7, 32, 24)         \
  X(Q8_0, 8, 32, 34)         \
  X(Q2_K, 10, 256, 84)       \
  X(Q3_K, 11, 256, 110)      \
  X(Q4_K, 12, 256, 144)      \
  X(Q5_K, 13, 256, 176)      \
  X(Q6_K, 14, 256, 210)      \
  X(IQ1_S, 19, 256, 50)      \
  X(IQ1_M, 29, 256, 56)      \
  X(IQ2_XXS, 16, 256, 66)    \
  X(IQ2_XS, 17, 256, 74)     \
  X(IQ2_S, 22, 256, 82)      \
  X(IQ3_XXS, 18, 256, 98)    \
  X(IQ3_S, 21, 256, 110)     \
  X(IQ4_NL, 20, 32, 18)      \
  X(IQ4_XS, 23, 256, 136)    \
  X(MXFP4, 39, 32, 17)       \
  X(NVFP4, 40, 64, 36)

namespace yoke {

enum class WeightType : uint8_t {
#define YOKE_ENUMERATOR(name, id, weights, bytes) k##name = (id),
  YOKE_WEIGHT_TYPES(YOKE_ENUMERATOR)
#undef YOKE_ENUMERATOR
};

struct WeightFormat {
  WeightType type;
  const char* name;
  int block_weights;
  int block_bytes;
};

inline constexpr std::array kWeightFormats = {
#define YOKE_FORMAT(name, id, weights, bytes) \
  WeightFormat{WeightType::k##name, #name, weights, bytes},
    YOKE_WEIGHT_TYPES(YOKE_FORMAT)
#undef YOKE_FORMAT
};

// Kernels read weights in groups of this many, so every matrix's width is a multiple of it.
inline constexpr int kGroupWeights = 32;

constexpr std::optional<WeightType> WeightTypeFromId(uint32_t gguf_id) {
  for (const WeightFormat& format : kWeightFormats) {
    if (static_cast<uint32_t>(format.type) == gguf_id) return format.type;
  }
  return std::nullopt;
}

constexpr WeightFormat FormatOf(WeightType type) {
  switch (type) {
#define YOKE_CASE(name, id, weights, bytes) \
  case WeightType::k##name:                 \
    return {type, #name, weights, bytes};
    YOKE_WEIGHT_TYPES(YOKE_CASE)
#undef YOKE_CASE
  }
  return {type, "unknown", 1, 0};
}

constexpr bool IsFloat(WeightType type) { return FormatOf(type).block_weights == 1; }

// Of 16 bits or more, so that its values need no scale beside them.
constexpr bool IsWideFloat(WeightType type) {
  return IsFloat(type) && FormatOf(type).block_bytes > 1;
}

// A matrix's input width can be cut only at multiples of this.
constexpr int CutWeights(WeightType type) {
  return IsFloat(type) ? kGroupWeights : FormatOf(type).block_weights;
}

// The bytes of `weights` weights, which must fill whole blocks.
constexpr int64_t WeightBytes(WeightType type, int64_t weights) {
  return weights / FormatOf(type).block_weights * FormatOf(type).block_bytes;
}

}  // namespace yoke
