// The GGUF format, versions 2 and 3.
#pragma once

#include <cstddef>
#include <span>

#include "common/base/status.h"
#include "common/files/metadata.h"
#include "common/files/tensor.h"

namespace yoke {

struct GgufContents {
  Metadata metadata;
  Tensors tensors;  // Point into the parsed bytes.
};

// Parses one file, which may be a part of a split model. Safe on any bytes.
absl::StatusOr<GgufContents> ParseGguf(std::span<const std::byte> file);

// Whether the start of a file is too short to show either its whole header or a fault in that.
bool EndsWithinGgufHeader(std::span<const std::byte> start);

}  // namespace yoke
