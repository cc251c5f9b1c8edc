// GEMM of quantised weights and 8-bit activations.
#pragma once

#include "kernels/cpu/gemm/gemm_task.h"

namespace yoke::cpu {

// Each of these takes every quantised format. The portable one needs only kernels/formats.
namespace portable {
void MultiplyQuantised(const GemmTask& task);
}
namespace avx2 {
void MultiplyQuantised(const GemmTask& task);
}
namespace avx512 {
void MultiplyQuantised(const GemmTask& task);
}

}  // namespace yoke::cpu
