// An image's patches in the vision encoder, and its tokens in a sequence.
#pragma once

#include "common/base/image_limits.h"
#include "kernels/operands.h"
#include "kernels/portable.h"

namespace yoke {

// An image's size in tokens. Tokens are numbered row by row, and so are the patches within each.
struct ImageGrid {
  int32_t height = 0;
  int32_t width = 0;

  YOKE_PORTABLE int tokens() const { return height * width; }
  YOKE_PORTABLE int RowOfPatch(int patch) const {
    return patch / kTokenPatches / width * kTokenSidePatches +
           patch % kTokenPatches / kTokenSidePatches;
  }
  YOKE_PORTABLE int ColumnOfPatch(int patch) const {
    return patch / kTokenPatches % width * kTokenSidePatches + patch % kTokenSidePatches;
  }
};

// The queries, keys and values of all of an image's patches, as float16 in pages of kPageTokens
// patches. Each head is padded to kPatchHeadDim, so `data` must start out zeroed. It may then
// serve image after image.
struct PatchHeads {
  enum Kind : uint8_t { kQueries, kKeys, kValues, kKinds };

  uint16_t* data = nullptr;
  int patches = 0;
  int count = 0;
  int width = 0;  // A multiple of 4.

  YOKE_PORTABLE int pages() const { return (patches + kPageTokens - 1) / kPageTokens; }

  // [kPageTokens][kPatchHeadDim], but keys are transposed.
  YOKE_PORTABLE uint16_t* Page(int kind, int head, int page) const {
    return data + ((int64_t{head} * pages() + page) * kKinds + kind) * kPageTokens * kPatchHeadDim;
  }

  YOKE_PORTABLE uint16_t& At(int kind, int head, int patch, int index) const {
    const int row = patch % kPageTokens;
    return Page(
        kind, head,
        patch /
            kPageTokens)[kind == kKeys ? index * kPageTokens + row : row * kPatchHeadDim + index];
  }
};

// A token's position for M-RoPE. For text, all three are equal.
struct Coordinates {
  int time = 0;
  int row = 0;
  int column = 0;
};

// An image's tokens share one time, and the text after it goes on past its longer side.
struct ImageSpan {
  int32_t position = 0;
  int32_t time = 0;
  ImageGrid grid;

  // Of a position that lies in this image, or after it and before the next.
  YOKE_PORTABLE Coordinates At(int at) const {
    const int index = at - position;
    if (index < grid.tokens()) return {time, time + index / grid.width, time + index % grid.width};
    const int later =
        time + (grid.height > grid.width ? grid.height : grid.width) + index - grid.tokens();
    return {later, later, later};
  }
};

// Each slot's images from the last to the first, and then a span of zeros.
struct ImageSpans {
  static constexpr int kSlotStride = kMaxImages + 1;

  ImageSpan* spans = nullptr;  // Null if the model takes no images.

  YOKE_PORTABLE Coordinates At(int slot, int position) const {
    if (spans == nullptr) return {position, position, position};
    const ImageSpan* span = spans + int64_t{slot} * kSlotStride;
    while (position < span->position) ++span;
    return span->At(position);
  }
};

static_assert(sizeof(ImageSpan) * ImageSpans::kSlotStride == kImageSpansBytes);

}  // namespace yoke
