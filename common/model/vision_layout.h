// The vision encoder's programs, and its memory on the one rank that runs it.
#pragma once

#include "common/model/vision_spec.h"
#include "common/program/builder.h"

namespace yoke {

// The images whose encoded rows a rank keeps, since steps may take an image's rows in parts.
inline constexpr int kKeptImages = 4;

struct VisionLayout {
  // An image's patches run in bands of `limits.rows`. Attention needs all of them, so each segment
  // runs for every band before the next.
  Program layers;
  Program merger;  // Its rows are tokens, each of kTokenPatches patches.
  OpLimits limits;
  int most_tokens = 0;  // Of an image.

  // Offsets in the encoder's own allocation.
  int64_t pixels = 0;
  int64_t residual = 0;  // For all patches, as are the heads.
  int64_t heads = 0;
  int64_t working = 0;
  int64_t scratch = 0;
  std::array<int64_t, kKeptImages> kept = {};
  int64_t bytes = 0;
};

// Gives only the programs.
VisionLayout EmitVision(ProgramBuilder& builder, const VisionSpec& vision);

// Fills in the rest. `threads` are a CPU rank's, or 0.
void SizeVision(const VisionShape& shape, int most_tokens, int threads, VisionLayout& layout);

}  // namespace yoke
