// A matrix in VRAM is three arrays, or planes, one after the other: the words of every group, the
// side bytes of every group, and the head of every block (see kernels/formats/tile.h). Each runs
// through the matrix row by row, so a range of rows is three ranges of bytes.
#pragma once

#include "common/base/weight_type.h"

namespace yoke::cuda {

struct PlaneWidths {
  int word_bytes = 0;   // For each group.
  int side_bytes = 0;   // For each group.
  int head_bytes = 0;   // For each block.
  int block_shift = 0;  // A block has 2^block_shift groups.
};

PlaneWidths PlaneWidthsOf(WeightType type);

}  // namespace yoke::cuda
