#include "coordinator/images/header.h"

#include <algorithm>

#include "common/files/errors.h"
#include "coordinator/images/formats.h"

namespace yoke {
namespace {

absl::Status CheckLimits(const ImageHeader& header) {
  const auto [height, width] = header.stored;
  if (header.stored.area() > kMaxImagePixels) {
    return Invalid("is %d by %d pixels, but the limit is %d in all", width, height,
                   kMaxImagePixels);
  }
  if (std::max(height, width) > int64_t{kMaxAspectRatio} * std::min(height, width)) {
    return Invalid("is %d by %d pixels, but one side may be at most %d times the other", width,
                   height, kMaxAspectRatio);
  }
  if (header.buffer_bytes > kMaxImageBufferBytes) {
    return Invalid(
        "is a progressive JPEG file that takes %d MiB to decode, but the limit is %d MiB; scale it "
        "down, or save it as a baseline one",
        DivideUp(header.buffer_bytes, kMib), kMaxImageBufferBytes / kMib);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<const ImageFormat*> FindFormat(std::string_view file) {
  for (const ImageFormat* format : {&kPng, &kJpeg}) {
    if (file.starts_with(format->signature)) return format;
  }
  return Invalid("is neither a PNG nor a JPEG file");
}

absl::StatusOr<ImageHeader> ReadImageHeader(std::string_view file) {
  if (std::ssize(file) > kMaxImageBytes) {
    return Invalid("has %d bytes, but the limit is %d", file.size(), kMaxImageBytes);
  }
  ASSIGN_OR_RETURN(const ImageFormat* format, FindFormat(file));
  ASSIGN_OR_RETURN(const ImageHeader header, format->read_header(file));
  RETURN_IF_ERROR(CheckLimits(header));
  return header;
}

}  // namespace yoke
