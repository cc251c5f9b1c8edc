// The inner loops of the CPU back end, for one instruction set. Any thread may call them.
#pragma once

#include <cstdint>

#include "kernels/cpu/gemm/gemm_task.h"
#include "kernels/cpu/instruction_set.h"

namespace yoke::cpu {

inline constexpr int kMaxHeadDim = 128;
inline constexpr int kMaxPageQueries = 32;

// One query's online softmax over a split of the context: the result is values / total.
struct alignas(64) Partial {
  float values[kMaxHeadDim];
  float max_score;
  float total;  // Of exp(score - max_score).
};

static_assert(sizeof(Partial) == kPartialBytes);

// One KV head of one page, and the queries that attend to it.
struct PageVisit {
  const uint16_t* keys = nullptr;       // [head_dim][kPageTokens] float16.
  const uint16_t* values = nullptr;     // [kPageTokens][head_dim] float16.
  const uint16_t* next_keys = nullptr;  // To prefetch.
  int head_dim = 0;
  int queries = 0;                              // At most kMaxPageQueries.
  const float (*query)[kMaxHeadDim] = nullptr;  // Already scaled.
  const int* visible = nullptr;  // Tokens that each query sees: 1 or more, never decreasing.
  Partial* partials = nullptr;   // Updated.
};

struct Kernels {
  Multiply multiply_floats;
  Multiply multiply_quantised;

  // `count` is a multiple of kGroupWeights in these. `out` may be `in`.
  void (*rms_norm)(const float* in, const float* weights, float epsilon, int count, float* out);
  void (*quantise)(const float* in, int count, InputSpan* out);
  void (*to_halves)(const float* in, int count, uint16_t* out);
  void (*from_halves)(const uint16_t* in, int count, float* out);
  float (*dot)(const float* a, const float* b, int count);
  void (*add_scaled)(const float* in, float factor, int count, float* sum);

  // out = SiLU(gate) * up, for a multiple of 16 values.
  void (*gate)(const float* gate, const float* up, int count, float* out);

  // Returns the sum of exp((in - max) * factor), and stores the terms unless `out` is null.
  float (*sum_exp)(const float* in, int count, float max, float factor, float* out);

  void (*visit_page)(const PageVisit& visit);
};

// The processor must support `set`.
Kernels KernelsFor(InstructionSet set);

}  // namespace yoke::cpu
