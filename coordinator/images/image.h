// An image as the ranks read it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

namespace yoke {

struct Extent {
  int height = 0;
  int width = 0;

  int64_t area() const { return int64_t{height} * width; }
  bool operator==(const Extent&) const = default;
};

// Gets an image's rows from the top, as red, green and blue bytes.
using RowSink = std::function<void(std::span<const uint8_t>)>;

struct Image {
  Extent tokens;
  int32_t key = 0;                   // Negative, so no token's id. Images with one key are equal.
  std::string pixels;                // Red, green and blue bytes, row after row.
  std::array<uint8_t, 32> digest{};  // Their SHA-256, which unlike the key outlasts the process.
};

}  // namespace yoke
