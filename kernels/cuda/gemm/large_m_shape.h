// How the large-M GEMM cuts a problem into tiles.
#pragma once

#include <cstdint>

#include "kernels/cuda/device_traits.h"

namespace yoke::cuda {

// A tile has this many outputs, and its rows come in steps of 32.
inline constexpr int kLargeMTileColumns = 256;
inline constexpr int kLargeMRowStep = 32;

struct LargeMSize {
  int rows = 0;
  int column_blocks = 0;  // Of kLargeMTileColumns outputs.
  int slabs = 0;          // Along K.
  int most_splits = 1;    // That there is scratch memory for.
};

struct LargeMShape {
  int tile_rows = 0;
  int splits = 1;  // Of K.
};

// Short prompts and narrow matrices get lower tiles and split-K, to occupy all multiprocessors.
// The splits set the order of summation, so cards of one generation all get the same.
LargeMShape ChooseLargeMShape(const DeviceTraits& traits, const LargeMSize& size);

}  // namespace yoke::cuda
