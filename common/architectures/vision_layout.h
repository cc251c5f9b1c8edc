// Where the vision encoder lies in the memory of the one rank that runs it.
#pragma once

#include "common/architectures/layer_layout.h"

namespace yoke {

// The images whose encoded rows a rank keeps, since steps may take an image's rows in parts.
inline constexpr int kKeptImages = 4;

struct PlacedAffine {
  Placed matrix, scales, biases;
};

struct VisionLayout {
  VisionParts<PlacedAffine> weights;
  int most_tokens = 0;  // Of an image.
  OpLimits limits;      // An image's patches run in bands of these rows.

  // Offsets in the encoder's own allocation.
  int64_t pixels = 0;
  int64_t residual = 0;  // For all patches, as are the heads.
  int64_t heads = 0;
  int64_t working = 0;
  int64_t scratch = 0;
  std::array<int64_t, kKeptImages> kept = {};
  int64_t bytes = 0;
};

// `threads` are a CPU rank's, or 0.
VisionLayout LayOutVision(const VisionSpec& vision, int most_tokens, int threads,
                          SharePlacer& placer);

}  // namespace yoke
