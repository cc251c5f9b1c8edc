// Paged attention. A page holds, for each KV head, its keys and then its values, as
// [kPageTokens][head_dim] float16, or 8-bit codes and then their scales. Queries and keys are
// stored with the two values of each RoPE pair side by side.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

struct AttentionProblem {
  Rows qkv;
  Attention attention;
  KvLayer kv;
  const RowPlace* places = nullptr;
  void* out = nullptr;  // float16 [rows][heads][head_dim]
};

// Writes the rows' keys and values to the cache, and their queries to the output. Skips padding.
void StoreHeads(Launcher& launcher, const AttentionProblem& problem, int first_row, int rows);

// For the first `rows` rows, which have a sequence each. `split_counts` is zero between calls.
void DecodeAttention(Launcher& launcher, const AttentionProblem& problem, int rows,
                     float* split_results, int32_t* split_counts);

// Likewise for the rows of a verify batch.
void VerifyAttention(Launcher& launcher, const AttentionProblem& problem, int rows,
                     float* split_results, int32_t* split_counts);

// For prefill chunks, which must lie in consecutive rows. Long contexts are faster with enough
// `spare` memory.
void PrefillAttention(Launcher& launcher, const AttentionProblem& problem,
                      std::span<const PrefillChunk> prefills, std::span<std::byte> spare);

}  // namespace yoke::cuda
