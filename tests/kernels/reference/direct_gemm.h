// A quantised GEMM that calls one instruction set's kernel, without a back end or threads.
#pragma once

#include <vector>

#include "common/base/arithmetic.h"
#include "kernels/cpu/kernels.h"
#include "tests/kernels/reference/random_data.h"

namespace yoke::testing {

class DirectGemm {
 public:
  // Makes `rows` random input rows.
  DirectGemm(InstructionSet set, Random& random, int rows, int columns)
      : kernels_(cpu::KernelsFor(set)),
        spans_(DivideUp(columns, cpu::kSpanWeights)),
        input_(rows * spans_),
        tile_(spans_ * cpu::kTileOutputs) {
    for (int row = 0; row < rows; ++row) {
      kernels_.quantise(RandomNormal(random, columns).data(), columns, &input_[row * spans_]);
      inputs_.push_back(&input_[row * spans_]);
    }
  }

  // Multiplies all of `matrix`, which has at most kMaxTaskOutputs rows, by some input rows.
  const cpu::Results& Run(const HostMatrix& matrix, int first_row, int rows) {
    kernels_.multiply_quantised({.matrix = matrix,
                                 .outputs = matrix.rows,
                                 .rows = rows,
                                 .inputs = &inputs_[first_row],
                                 .results = results_,
                                 .weight_tile = tile_.data()});
    return results_;
  }

 private:
  cpu::Kernels kernels_;
  size_t spans_;
  std::vector<cpu::InputSpan> input_;
  std::vector<const void*> inputs_;
  std::vector<cpu::WeightSpan> tile_;
  cpu::Results results_ = {};
};

}  // namespace yoke::testing
