// The formats of image files. Failures are worded as ReadImageHeader's.
#pragma once

#include <string_view>

#include "coordinator/images/header.h"

namespace yoke {

struct ImageFormat {
  std::string_view signature;
  absl::StatusOr<ImageHeader> (*read_header)(std::string_view file);
  // Gives the stored rows, over white where they are transparent.
  absl::Status (*decode)(std::string_view file, const ImageHeader& header, const RowSink& take);
};

extern const ImageFormat kPng, kJpeg;

absl::StatusOr<const ImageFormat*> FindFormat(std::string_view file);

}  // namespace yoke
