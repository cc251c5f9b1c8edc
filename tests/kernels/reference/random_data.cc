#include "tests/kernels/reference/random_data.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>

#include "kernels/formats/dequantise.h"

namespace yoke::testing {
namespace {

float Uniform(Random& random, float low, float high) {
  return std::uniform_real_distribution<float>(low, high)(random);
}

// Truncates.
uint16_t ToHalf(float value) {
  const float size = std::abs(value);
  const uint32_t bits = size < 0x1p-14F ? static_cast<uint32_t>(size * 0x1p24F)
                                        : (std::bit_cast<uint32_t>(size) - 0x38000000U) >> 13;
  return static_cast<uint16_t>(bits | (value < 0 ? 0x8000U : 0));
}

void Store16(std::byte* at, uint16_t bits) { memcpy(at, &bits, sizeof(bits)); }

// Sets the only fields of a block in which random bits would not do.
void SetScales(WeightType type, float scale, float min, std::byte* block) {
  using enum WeightType;
  if (type == kMXFP4) {
    block[0] = static_cast<std::byte>(128 + std::lround(std::log2(std::abs(scale))));
  } else if (type == kIQ1_M) {
    for (int i = 0; i < 4; ++i) {
      std::byte& byte = block[49 + 2 * i];
      byte = (byte & std::byte{15}) | static_cast<std::byte>((ToHalf(scale) >> 4 * i & 15) << 4);
    }
  } else {
    const int at = type == kQ2_K ? 80 : type == kQ3_K ? 108 : type == kQ6_K ? 208 : 0;
    Store16(block + at, ToHalf(scale));
    if (type == kQ4_1 || type == kQ5_1 || type == kQ2_K || type == kQ4_K || type == kQ5_K) {
      Store16(block + at + 2, ToHalf(min));
    }
  }
}

void FillFloats(Random& random, WeightType type, float size, std::byte* block) {
  for (const float value : RandomNormal(random, kGroupWeights, 0, size)) {
    if (type == WeightType::kF32) {
      memcpy(block, &value, sizeof(value));
    } else {
      const auto truncated = static_cast<uint16_t>(std::bit_cast<uint32_t>(value) >> 16);
      Store16(block, type == WeightType::kF16 ? ToHalf(value) : truncated);
    }
    block += WeightBytes(type, 1);
  }
}

// The root mean square of random bits in the formats that leave the size to the matrix's scale.
std::optional<float> UnscaledSize(WeightType type) {
  if (type == WeightType::kF8_E4M3) return 100;
  if (type == WeightType::kNVFP4) return 300;
  return std::nullopt;
}

// Fills CutWeights(type) weights, with a root mean square near UnscaledSize or else `size`.
void FillBlock(Random& random, WeightType type, float size, std::byte* block) {
  if (IsWideFloat(type)) return FillFloats(random, type, size, block);
  std::generate_n(block, WeightBytes(type, CutWeights(type)), [&] {
    const auto byte = static_cast<uint8_t>(random());
    const bool is_nan = type == WeightType::kF8_E4M3 && byte % 128 == 127;
    return static_cast<std::byte>(is_nan ? 0 : byte);
  });
  if (UnscaledSize(type)) return;
  const float min = Uniform(random, -8, 8);
  SetScales(type, 1, min, block);
  std::vector<float> weights(CutWeights(type));
  Dequantise(type, block, weights);
  float squares = 0;
  for (const float weight : weights) squares += weight * weight;
  const float scale = size / std::sqrt(squares / static_cast<float>(weights.size())) *
                      Uniform(random, 0.5F, 1.5F) * (random() % 2 == 0 ? 1.0F : -1.0F);
  SetScales(type, scale, scale * min, block);
}

}  // namespace

std::vector<float> RandomNormal(Random& random, int64_t count, float mean, float deviation) {
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

std::vector<float> RandomActivations(Random& random, int rows, int width) {
  std::vector<float> values = RandomNormal(random, int64_t{rows} * width);
  float row_size = 1;
  float group_size = 1;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % width == 0) row_size = Uniform(random, 0.2F, 3);
    if (i % kGroupWeights == 0) group_size = Uniform(random, 0.3F, 1.5F);
    values[i] *= row_size * group_size;
  }
  return values;
}

std::vector<float> Weights::Row(int row) const {
  std::vector<float> values(columns);
  Dequantise(type, bytes.data() + row * WeightBytes(type, columns), values);
  for (float& value : values) value *= scale;
  return values;
}

Weights RandomWeights(Random& random, WeightType type, int rows, int columns) {
  // Later blocks repeat early ones at random, which makes large matrices quickly.
  constexpr int64_t kFreshBlocks = 512;
  const int64_t block_bytes = WeightBytes(type, CutWeights(type));
  const int64_t blocks = int64_t{rows} * columns / CutWeights(type);
  Weights weights = {type, rows, columns, std::vector<std::byte>(blocks * block_bytes)};
  const float size = 1 / std::sqrt(static_cast<float>(columns));
  if (const auto stored = UnscaledSize(type)) {
    weights.scale = size / *stored * Uniform(random, 0.5F, 1.5F);
  }
  std::byte* data = weights.bytes.data();
  for (int64_t i = 0; i < blocks; ++i) {
    if (i < kFreshBlocks) {
      FillBlock(random, type, size, data + i * block_bytes);
    } else {
      memcpy(data + i * block_bytes, data + random() % kFreshBlocks * block_bytes, block_bytes);
    }
  }
  return weights;
}

Weights IdentityWeights(int size) {
  Weights weights = {WeightType::kF32, size, size,
                     std::vector<std::byte>(sizeof(float) * size * size)};
  constexpr float kOne = 1;
  for (size_t i = 0; i < static_cast<size_t>(size); ++i) {
    memcpy(&weights.bytes[sizeof(float) * i * (size + 1)], &kOne, sizeof(kOne));
  }
  return weights;
}

}  // namespace yoke::testing
