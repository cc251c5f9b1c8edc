// The unit of work of the GEMM kernels, which read weights in the file's block layout.
//
// Every kernel adds up an output in one fixed order, so a result does not depend on how a GEMM is
// cut into tasks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/program/cpu_scratch.h"
#include "kernels/operands.h"

// Loops over arrays of vectors must unroll, or the arrays move from registers to memory.
#define YOKE_CPU_UNROLL _Pragma("GCC unroll 16")

namespace yoke::cpu {

inline constexpr int kMaxTaskRows = 48;
inline constexpr int kMaxTaskOutputs = 64;

using Results = float[kMaxTaskRows][kMaxTaskOutputs];

// A span of 256 weights or activations is 16 lanes of 16 values, with the lanes side by side. Four
// byte-wise dot products then leave each lane's whole sum in one 32-bit word, and a single
// multiplication applies 16 different scales.
inline constexpr int kSpanLanes = 16;

// The lane of one half of a group. This is the order that transposing within 128 bits gives.
constexpr int LaneOf(int group, int half) { return group / 4 * 8 + half * 4 + group % 4; }

struct alignas(64) InputSpan {
  uint32_t codes[4][kSpanLanes];  // Signed bytes, never -128.
  float scales[kSpanLanes];
  float sums[kSpanLanes];  // Of the lane's codes.
};

struct alignas(64) WeightSpan {
  uint32_t codes[4][kSpanLanes];
  float scales[kSpanLanes];
  float offsets[kSpanLanes];
};

static_assert(sizeof(InputSpan) == kSpanBytes && sizeof(WeightSpan) == kSpanBytes);

// results[r][o] = row first_output + o of `matrix`, times inputs[r].
struct GemmTask {
  HostMatrix matrix;
  int first_output = 0;
  int outputs = 0;  // Results up to the next multiple of kTileOutputs are overwritten too.
  int rows = 0;
  // Floats for a float matrix, and otherwise InputSpans, the last of them padded with zeros.
  const void* const* inputs = nullptr;
  float (*results)[kMaxTaskOutputs] = nullptr;
  void* weight_tile = nullptr;  // Room for kTileOutputs rows of floats, rounded up to whole spans.
};

using Multiply = void (*)(const GemmTask& task);

// How far ahead of their reads the kernels prefetch weights.
inline constexpr int kPrefetchBytes = 2048;

// Prefetching is never a fault, even beyond the end of a matrix.
template <int kBytes>
__attribute__((always_inline)) inline void PrefetchAhead(const uint8_t* weights) {
  YOKE_CPU_UNROLL
  for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(weights + kPrefetchBytes + line);
}

}  // namespace yoke::cpu
