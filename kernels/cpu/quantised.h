// Products of quantised weights and 8-bit activations.
#pragma once

#include "kernels/cpu/product.h"

namespace yoke::cpu {

// Unpacks one row of a matrix into whole spans. What lies past its last column is finite.
using UnpackRow = void (*)(const Matrix& matrix, int row, WeightSpan* spans);

// Serves every quantised format through kernels/formats, with codes as signed bytes.
void UnpackAnyRow(const Matrix& matrix, int row, WeightSpan* spans);

// Each of these takes every quantised format.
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
