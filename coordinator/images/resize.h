// Chooses the size at which the model sees an image, and scales it, as Transformers does.
#pragma once

#include <cstdint>
#include <string>

#include "common/image_limits.h"
#include "coordinator/images/image.h"

namespace yoke {

// Smaller images are enlarged to about this many.
inline constexpr int kFewestImageTokens = 64;

// The grid of at most `most_tokens` squares of `token_side` pixels that is nearest to `pixels`.
Extent TokensFor(Extent pixels, int token_side, int most_tokens);

// Each pixel starts with its kImageChannels bytes. The strides are in bytes, and may be negative.
struct PixelView {
  const uint8_t* first = nullptr;
  Extent extent;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
};

// With a bicubic filter, which widens to shrink. The result has no gaps.
std::string Resize(const PixelView& source, Extent extent);

}  // namespace yoke
