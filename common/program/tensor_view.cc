#include "common/program/tensor_view.h"

#include <bit>
#include <cstring>

#include "common/base/status.h"

namespace yoke {

std::vector<float> ReadFloats(const TensorView& vector) {
  YOKE_CHECK(IsWideFloat(vector.type) && !vector.empty());
  const int64_t size = WeightBytes(vector.type, 1);
  std::vector<float> values(vector.columns);
  for (int i = 0; i < vector.columns; ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, vector.data + i * size, size);
    values[i] = vector.type == WeightType::kF16
                    ? static_cast<float>(std::bit_cast<_Float16>(static_cast<uint16_t>(bits)))
                    : std::bit_cast<float>(vector.type == WeightType::kBF16 ? bits << 16 : bits);
  }
  return values;
}

}  // namespace yoke
