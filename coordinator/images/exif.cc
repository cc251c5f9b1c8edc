#include "coordinator/images/exif.h"

#include <cstdint>
#include <iterator>

namespace yoke {
namespace {

constexpr uint32_t kOrientationTag = 0x112;
constexpr uint32_t kShortType = 3;
constexpr size_t kEntryBytes = 12;

// By the tag's value, from 1.
constexpr Orientation kOrientations[] = {
    {false, false, false}, {false, true, false}, {true, true, false}, {true, false, false},
    {false, false, true},  {true, false, true},  {true, true, true},  {false, true, true}};

}  // namespace

Orientation ReadOrientation(std::string_view tiff) {
  const bool is_big_endian = tiff.starts_with("MM");
  if (!is_big_endian && !tiff.starts_with("II")) return {};
  const auto number = [&](size_t offset, size_t bytes) {
    uint32_t value = 0;
    for (size_t i = 0; i < bytes && offset + bytes <= tiff.size(); ++i) {
      value = value << 8 | static_cast<uint8_t>(tiff[offset + (is_big_endian ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t i = 0; i < number(directory, 2); ++i) {
    const size_t entry = directory + 2 + i * kEntryBytes;
    if (entry >= tiff.size()) break;
    if (number(entry, 2) != kOrientationTag) continue;
    const uint32_t value = number(entry + 8, number(entry + 2, 2) == kShortType ? 2 : 4);
    if (value >= 1 && value <= std::size(kOrientations)) return kOrientations[value - 1];
  }
  return {};
}

}  // namespace yoke
