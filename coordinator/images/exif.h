// The one thing that Yoke reads of EXIF data.
#pragma once

#include <string_view>

namespace yoke {

inline constexpr std::string_view kExifSignature("Exif\0\0", 6);

// How stored pixels become upright: each flag applies to the result of the one before.
struct Orientation {
  bool flips_rows = false;  // The top becomes the bottom.
  bool flips_columns = false;
  bool transposes = false;
};

// `exif` may lack the signature. Data that are damaged or say nothing leave pixels as they are.
Orientation ReadOrientation(std::string_view exif);

}  // namespace yoke
