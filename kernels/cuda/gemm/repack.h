// Turns weights from the file's blocks into planes. The blocks may lie in VRAM or in page-locked
// RAM, start at a multiple of 16 bytes, and are read up to the next such multiple.
#pragma once

#include <span>

#include "kernels/cuda/queue.h"
#include "kernels/operands.h"

namespace yoke::cuda {

// Fills `rows` rows of `matrix`, from `first_row` on.
void RepackRows(Queue& queue, const void* blocks, const Matrix& matrix, int first_row, int rows);

// See Ops::FetchExperts.
void FetchExperts(Queue& queue, std::span<const Fetch> fetches, const Experts& shape, int hidden);

// The same, for a list that the previous kernel leaves in VRAM.
void FetchListedExperts(Queue& queue, int blocks, const int* count, const Fetch* fetches,
                        const Experts& shape, int hidden);

}  // namespace yoke::cuda
