// From an image's file to its pixels.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/images/header.h"

namespace yoke {

// The image upright, over white where it is transparent, and scaled to `extent`: red, green and
// blue bytes, row after row. `header` must be the file's. Rows are scaled as they are
// decoded, so the full image is never in memory. Fails as ReadImageHeader does, also if the file is
// cut short.
absl::StatusOr<std::string> DecodeImage(std::string_view file, const ImageHeader& header,
                                        Extent extent);

}  // namespace yoke
