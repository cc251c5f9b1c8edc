// What can be known of an image's file, and refused, without decoding it.
#pragma once

#include <string_view>

#include "common/base/arithmetic.h"
#include "common/base/status.h"
#include "coordinator/images/exif.h"
#include "coordinator/images/image.h"

namespace yoke {

inline constexpr int64_t kMaxImageBytes = 10 * kMib;
inline constexpr int64_t kMaxImagePixels = int64_t{8192} * 6144;
inline constexpr int kMaxAspectRatio = 200;
inline constexpr int64_t kMaxImageBufferBytes = 80 * kMib;

struct ImageHeader {
  Extent stored;  // In pixels.
  Orientation orientation;
  // What decoding holds beyond a few rows, for a progressive or interlaced image.
  int64_t buffer_bytes = 0;

  Extent upright() const {
    return orientation.transposes ? Extent{stored.width, stored.height} : stored;
  }
};

// Reads a PNG or JPEG file's header, and is safe on any bytes. Fails with InvalidArgument, in words
// that follow the image's name, if it is neither, is damaged, or passes a limit.
absl::StatusOr<ImageHeader> ReadImageHeader(std::string_view file);

}  // namespace yoke
