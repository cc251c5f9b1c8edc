// SparseAttention for the rows of a prefill chunk that attend to much of their context.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/sparse_attention.h"

namespace yoke::cuda {

// Takes as many of the chunk's first rows as gain from it, which may be none. Returns their number.
int TiledAttention(Launcher& launcher, const SparseAttentionProblem& attention,
                   const PrefillChunk& prefill);

}  // namespace yoke::cuda
