// Turns weights from the file's blocks into planes. The blocks may lie in VRAM or in page-locked
// RAM, start at a multiple of 16 bytes, and are read up to the next such multiple.
#pragma once

#include <span>

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

// Fills `rows` rows of `matrix`, from `first_row` on.
void RepackRows(Launcher& launcher, const void* blocks, const Matrix& matrix, int first_row,
                int rows);

// See Ops::FetchExperts.
void FetchExperts(Launcher& launcher, std::span<const Fetch> fetches, const Experts& shape,
                  int hidden);

// The same, for a list that the previous kernel leaves in VRAM.
void FetchListedExperts(Launcher& launcher, int blocks, const int* count, const Fetch* fetches,
                        const Experts& shape, int hidden);

}  // namespace yoke::cuda
