// What can be known of an image's file, and refused, without decoding it.
#pragma once

#include <string_view>

#include "common/arithmetic.h"
#include "common/status.h"
#include "coordinator/images/exif.h"
#include "coordinator/images/image.h"

namespace yoke {

inline constexpr int64_t kMaxImageBytes = 10 * kMib;
inline constexpr int64_t kMaxImagePixels = int64_t{8192} * 6144;
inline constexpr int kMaxAspectRatio = 200;

struct ImageHeader {
  Extent stored;  // In pixels.
  Orientation orientation;

  Extent upright() const {
    return orientation.transposes ? Extent{stored.width, stored.height} : stored;
  }
};

// Walks through a whole PNG or JPEG file, and is safe on any bytes. Fails with InvalidArgument, in
// words that follow the image's name, if it is neither, is cut short, or passes a limit.
absl::StatusOr<ImageHeader> ReadImageHeader(std::string_view file);

}  // namespace yoke
