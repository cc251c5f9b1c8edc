// Products of quantised weights and 8-bit activations.
#pragma once

#include "kernels/cpu/gemm/product.h"

namespace yoke::cpu {

// Each of these takes every quantised format. The portable one needs only kernels/formats.
namespace portable {
void MultiplyQuantised(const Product& product);
}
namespace avx2 {
void MultiplyQuantised(const Product& product);
}
namespace avx512 {
void MultiplyQuantised(const Product& product);
}

}  // namespace yoke::cpu
