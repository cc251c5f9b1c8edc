// Attention over paged KV. A page holds, for each KV head, its keys and then its values, as
// [kPageTokens][head width] float16, or codes and then their scales. Queries and keys are stored
// with the two values that RoPE turns together side by side.
#pragma once

#include "kernels/cuda/queue.h"
#include "kernels/operands.h"

namespace yoke::cuda {

struct AttentionProblem {
  Rows qkv;
  Attention attention;
  KvLayer kv;
  const RowPlace* places = nullptr;
  void* out = nullptr;  // float16 [rows][heads][head width]
};

// For the first `rows` rows, which have a sequence each. `split_counts` is zero between calls.
void AttendSingleRows(Queue& queue, const AttentionProblem& problem, int rows, float* split_results,
                      int32_t* split_counts);

// Likewise for the rows of a window, with room for one.
void AttendWindow(Queue& queue, AttentionProblem problem, int rows, float* split_results,
                  int32_t* split_counts);

// For runs, which must lie in consecutive rows. Long contexts are faster with enough `spare`
// memory.
void AttendRuns(Queue& queue, const AttentionProblem& problem, std::span<const Run> runs,
                std::span<std::byte> spare);

}  // namespace yoke::cuda
