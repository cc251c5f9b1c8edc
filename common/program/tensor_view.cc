#include "common/program/tensor_view.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "common/base/status.h"

namespace yoke {
namespace {

float FromHalf(uint16_t bits) {
  const int exponent = (bits >> 10) & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  float magnitude = 0;
  if (exponent == 0) {
    magnitude = std::ldexp(fraction, -24);
  } else if (exponent < 31) {
    magnitude = std::ldexp(1024 + fraction, exponent - 25);
  } else {
    magnitude = fraction == 0 ? INFINITY : NAN;
  }
  return (bits >> 15) != 0 ? -magnitude : magnitude;
}

}  // namespace

std::vector<float> ReadFloats(const TensorView& vector) {
  YOKE_CHECK(IsFloat(vector.type) && !vector.empty());
  std::vector<float> values(vector.columns);
  if (vector.type == WeightType::kF32) {
    std::memcpy(values.data(), vector.data, values.size() * sizeof(float));
    return values;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, vector.data + i * sizeof(bits), sizeof(bits));
    values[i] = vector.type == WeightType::kF16 ? FromHalf(bits)
                                                : std::bit_cast<float>(uint32_t{bits} << 16);
  }
  return values;
}

}  // namespace yoke
