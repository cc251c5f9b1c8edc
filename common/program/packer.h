// Lays out one allocation.
#pragma once

#include <cstdint>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"

namespace yoke {

inline constexpr int64_t kWordBytes = 4;  // Of a float or an int32_t.

// Hands out aligned offsets, one after another.
class Packer {
 public:
  int64_t Take(int64_t bytes) {
    return std::exchange(bytes_, bytes_ + RoundUp(bytes, kAlignmentBytes));
  }

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

}  // namespace yoke
