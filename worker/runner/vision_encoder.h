// Turns an image into rows that take the place of embedded tokens.
#pragma once

#include <string_view>

#include "common/model/blocks/vision_encoder.h"
#include "worker/runner/runner.h"

namespace yoke {

struct VisionEncoder {
  // `pixels` are on the host. `out` gets a row for each token. Leaves the back end working in the
  // encoder's memory.
  void Encode(ImageGrid grid, std::string_view pixels, Rows out) const;

  Backend& backend;
  WeightMemory weights;
  VisionShape shape;
  VisionLayout layout;
  const Buffer& memory;  // Of `layout.bytes`, and zeroed at first.
};

}  // namespace yoke
