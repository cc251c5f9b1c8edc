// Sampling on the device. These have the contracts of Ops::Sample and Ops::AppendTokens.
#pragma once

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

struct SampleProblem {
  const RowPlace* places = nullptr;
  Rows logits;
  TokenTable tokens;
  const Sampling* sampling = nullptr;
  SampledToken* out = nullptr;
  int32_t* occurrences = nullptr;  // Working memory that is zero between calls.
  void* slices = nullptr;          // Working memory.
};

void Sample(Launcher& launcher, int rows, const SampleProblem& problem);

void AppendTokens(Launcher& launcher, int rows, const RowPlace* places, const SampledToken* sampled,
                  const TokenTable& tokens);

}  // namespace yoke::cuda
