// Routing for batches too large for the GEMV kernels.
#pragma once

#include "kernels/cuda/gemm/gemm.h"

namespace yoke::cuda {

// logits = input * router, from float16 rows, for unlike cards. Tensor cores round differently from
// one generation to the next, so this uses plain multiply-adds in a fixed order.
void RouterGemm(Launcher& launcher, int rows, const void* input, const Matrix& router,
                float* logits);

// Chooses each row's experts into `choices`, and fills `groups`. Padding rows get none.
void GroupByExpert(Launcher& launcher, const RowPlace* places, const float* logits, void* choices,
                   const PairsByExpert& groups);

// Adds each row's pair `outputs`, which are scaled quads, into `sum`: weighted, and in the order of
// their experts' ids.
void SumExperts(Launcher& launcher, int rows, int experts_per_row, const void* choices,
                const Experts& experts, const GemmOutput& outputs, const Sum& sum);

}  // namespace yoke::cuda
