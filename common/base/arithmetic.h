// Integer rounding and byte units.
#pragma once

#include <cstdint>
#include <type_traits>

namespace yoke {

inline constexpr int64_t kMib = int64_t{1} << 20;

template <typename T>
constexpr T DivideUp(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T RoundUp(T value, std::type_identity_t<T> multiple) {
  return DivideUp(value, multiple) * multiple;
}

}  // namespace yoke
