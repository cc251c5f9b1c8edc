// Equal slots for experts, one after another.
#pragma once

#include <cstddef>
#include <cstdint>

namespace yoke {

struct Slots {
  std::byte* data = nullptr;
  int64_t slot_bytes = 0;
  int count = 0;

  std::byte* operator[](int slot) const { return data + slot * slot_bytes; }
  // The `index`-th of so many equal parts.
  Slots Part(int index, int parts) const {
    return {(*this)[index * (count / parts)], slot_bytes, count / parts};
  }
};

}  // namespace yoke
