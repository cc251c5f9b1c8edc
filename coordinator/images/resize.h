// Chooses the size at which the model sees an image, and scales it, as Transformers does.
#pragma once

#include "common/base/image_limits.h"
#include "coordinator/images/image.h"

namespace yoke {

// Smaller images are enlarged to about this many.
inline constexpr int kFewestImageTokens = 64;

// The grid of at most `most_tokens` squares of `token_side` pixels that is nearest to `pixels`.
Extent TokensFor(Extent pixels, int token_side, int most_tokens);

// Each gives a sink for one image, which scales a side with a bicubic filter and passes rows on as
// soon as they are whole. The filter widens to shrink.
RowSink ScaleWidth(int from, int to, RowSink next);
RowSink ScaleHeight(int from, int to, RowSink next);

}  // namespace yoke
