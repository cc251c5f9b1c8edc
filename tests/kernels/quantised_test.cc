#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "kernels/cpu/instruction_set.h"
#include "tests/kernels/reference/direct_gemm.h"

namespace yoke::testing {
namespace {

// The kernels have different loops for different numbers of rows, and prepare spans ahead on the
// guess that they lie side by side. The columns of a shard that is read from the file do not.
void CheckAnyRowsAndStride(InstructionSet set) {
  if (!IsSupported(set)) GTEST_SKIP() << "the processor lacks this instruction set";
  constexpr int kRows = 6;
  constexpr int kOutputs = 7;
  Random random;
  for (const WeightFormat& format : kWeightFormats) {
    if (IsFloat(format.type)) continue;
    for (const int columns : {3 * cpu::kSpanWeights, 11 * cpu::kSpanWeights}) {
      const Weights weights = RandomWeights(random, format.type, kOutputs, columns);
      DirectGemm gemm(set, random, kRows, columns);
      std::vector<std::vector<float>> alone;
      for (int row = 0; row < kRows; ++row) {
        const float* results = gemm.Run(weights.View(), row, 1)[0];
        alone.emplace_back(results, results + kOutputs);
      }

      const int64_t row_bytes = WeightBytes(format.type, columns);
      HostMatrix shard = weights.View();
      shard.row_stride_bytes += WeightBytes(format.type, cpu::kSpanWeights);
      std::vector<std::byte> file((kOutputs - 1) * shard.row_stride_bytes + row_bytes);
      for (int output = 0; output < kOutputs; ++output) {
        std::copy_n(&weights.bytes[output * row_bytes], row_bytes,
                    &file[output * shard.row_stride_bytes]);
      }
      shard.data = file.data();
      for (int rows = 1; rows <= kRows; ++rows) {
        const cpu::Results& results = gemm.Run(shard, 0, rows);
        for (int row = 0; row < rows; ++row) {
          EXPECT_EQ(std::vector<float>(results[row], results[row] + kOutputs), alone[row])
              << format.name << ", " << columns << " columns, row " << row << " of " << rows;
        }
      }
    }
  }
}

TEST(QuantisedGemm, GivesTheSameBitsForAnyRowsAndStrideOnAvx2) {
  CheckAnyRowsAndStride(InstructionSet::kAvx2);
}

TEST(QuantisedGemm, GivesTheSameBitsForAnyRowsAndStrideOnAvx512) {
  CheckAnyRowsAndStride(InstructionSet::kAvx512);
}

}  // namespace
}  // namespace yoke::testing
