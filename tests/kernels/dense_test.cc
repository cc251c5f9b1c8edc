// Embed, NormGemm, BatchedGemm, GateUpGemm and Gemm.
#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/rowwise/row_op.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

using enum WeightType;

constexpr float kUntouched = 12345;

struct Shape {
  WeightType type;
  int outputs;
};

// The widths that `type` allows: short ones, and ones that end inside a back end's tiles.
std::vector<int> WidthsFor(WeightType type) {
  if (CutWeights(type) == 32) return {32, 96, 576, 2048};
  if (CutWeights(type) == 64) return {64, 576, 2048};
  return {256, 768, 2048};
}

// The first rows of one input serve every batch size, so the reference is computed once.
struct Input {
  Input(Device& device, Random& random, int rows, int width) {
    const std::vector<float> values = RandomActivations(random, rows, width);
    const std::vector<float> weights = RandomNormal(random, width, 1, 0.2F);
    normed = {{device.Upload(values), width}, device.Upload(weights), kEpsilon};
    expected = RmsNorm(Exactly(values, width), weights, kEpsilon);
  }

  Normed normed;
  Table expected;
};

// `expected` for the first `rows` rows, and then one row that must keep the values of `before`.
Table FirstRows(const Table& expected, int rows, const Row& before) {
  Table table(expected.begin(), expected.begin() + rows);
  for (Row& row : table) row.insert(row.end(), before.begin() + std::ssize(row), before.end());
  table.push_back(before);
  return table;
}

void CheckNormGemm(Device& device, Random& random, double rounding, int width,
                   const std::vector<Shape>& shapes, std::span<const int> batches) {
  const Input input(device, random, batches.back(), width);
  std::vector<Matrix> matrices;
  Table expected(batches.back());
  std::string name;
  for (const Shape& shape : shapes) {
    const Weights weights = RandomWeights(random, shape.type, shape.outputs, width);
    matrices.push_back(device.Load(weights));
    const Table part = Multiply(weights, input.expected, rounding);
    for (size_t row = 0; row < part.size(); ++row) {
      expected[row].insert(expected[row].end(), part[row].begin(), part[row].end());
    }
    name += absl::StrFormat(" %s[%d]", FormatOf(shape.type).name, shape.outputs);
  }
  for (const int rows : batches) {
    const int stride = static_cast<int>(expected[0].size()) + 8;
    const Rows out = device.FilledRows(rows + 1, stride, kUntouched);
    device->NormGemm(rows, input.normed, matrices, out);
    EXPECT_TABLE(device.Download(out, rows + 1), stride,
                 FirstRows(expected, rows, Row(stride, {kUntouched, 0})),
                 absl::StrFormat("NormGemm, %d rows, %d ->%s", rows, width, name));
  }
  device.Release();
}

struct FeedForward {
  WeightType gate, up, down;
  int hidden, width, outputs;
  float limit = kNoLimit;
};

void CheckFeedForward(Device& device, Random& random, double rounding, const FeedForward& f,
                      std::span<const int> batches) {
  const Input input(device, random, batches.back(), f.hidden);
  const Weights gate = RandomWeights(random, f.gate, f.width, f.hidden);
  const Weights up = RandomWeights(random, f.up, f.width, f.hidden);
  const Weights down = RandomWeights(random, f.down, f.outputs, f.width);
  const Matrix matrices[] = {device.Load(gate), device.Load(up), device.Load(down)};
  const Table output =
      Multiply(down, GateUpGemm(gate, up, input.expected, rounding, f.limit), rounding);
  const std::vector<float> before = RandomNormal(random, (batches.back() + 1L) * f.outputs);
  const Table residual = Exactly(before, f.outputs);
  for (const int rows : batches) {
    for (const bool keep : {true, false}) {
      const Sum sum = {{device.Upload(before), f.outputs}, keep, keep ? 0.5F : 1};
      if (!keep) device.Write(std::vector<float>(size_t{1} * rows * f.outputs, NAN), sum.rows.data);
      const Operand gated =
          device->GateUpGemm(rows, input.normed, matrices[0], matrices[1], {f.limit});
      device->Gemm(rows, gated, matrices[2], sum);
      EXPECT_TABLE(
          device.Download(sum.rows, rows + 1), f.outputs,
          FirstRows(AddTo(residual, {output.begin(), output.begin() + rows}, keep, sum.scale), rows,
                    residual[rows]),
          absl::StrFormat("GateUpGemm %s, %s and Gemm %s, %d rows, %d -> %d -> %d, keep %d",
                          FormatOf(f.gate).name, FormatOf(f.up).name, FormatOf(f.down).name, rows,
                          f.hidden, f.width, f.outputs, keep));
    }
  }
  device.Release();
}

TEST_P(OpsTest, EmbedsEveryFormat) {
  constexpr int kFirstToken = 100;
  constexpr int kTableRows = 37;
  const std::vector<int32_t> tokens = {100, 136, 99, 137, 0, 117, 101, 120};
  const std::vector<RowPlace> places = {{1, 3}, {-1, 0}, {0, 0}, {0, 1}, {0, 2}, {0, 3}};
  for (const WeightFormat& format : kWeightFormats) {
    for (const int width : WidthsFor(format.type)) {
      const Weights table = RandomWeights(random(), format.type, kTableRows, width);
      Table expected;
      for (const RowPlace place : places) {
        const int index =
            place.slot < 0 ? -1 : tokens[place.slot * 4 + place.position] - kFirstToken;
        Row& row = expected.emplace_back(width);
        if (index < 0 || index >= kTableRows) continue;
        const std::vector<float> values = table.Row(index);
        // A fused multiply-add may round differently, relative to the scaled code.
        const double step = 3 * kFloat32Rounding * std::ranges::max(values);
        for (int i = 0; i < width; ++i) row[i] = {3.0 * values[i], step * step};
      }
      const Rows out = device().FilledRows(6, width, NAN);
      device()->Embed(device().MakeBatch(places, 2), {device().Upload(tokens), 4},
                      device().Load(table), kFirstToken, 3, out);
      EXPECT_TABLE(device().Download(out, 6), width, expected,
                   absl::StrFormat("Embed %s, width %d", format.name, width));
    }
    device().Release();
  }
}

TEST_P(OpsTest, NormGemmTakesEveryFormat) {
  for (const WeightFormat& format : kWeightFormats) {
    for (const int width : WidthsFor(format.type)) {
      CheckNormGemm(device(), random(), rounding(), width, {{format.type, width > 256 ? 37 : 150}},
                    batches());
    }
  }
}

TEST_P(OpsTest, NormGemmTakesMixedFormatsSideBySide) {
  CheckNormGemm(device(), random(), rounding(), 512, {{kQ4_K, 128}, {kQ4_K, 64}, {kQ6_K, 64}},
                kBatchSizes);
  CheckNormGemm(device(), random(), rounding(), 256, {{kBF16, 70}, {kIQ3_S, 1}, {kQ8_0, 45}},
                kBatchSizes);
  CheckNormGemm(device(), random(), rounding(), 96, {{kQ5_0, 19}, {kF32, 130}}, kBatchSizes);
  CheckNormGemm(device(), random(), rounding(), 576, {{kBF16, 576}, {kBF16, 192}, {kF16, 192}},
                kBatchSizes);
}

TEST_P(OpsTest, FusedBiasesGiveWhatAddingThemGives) {
  if (GetParam() != "Cuda") GTEST_SKIP() << "the CPU does not fuse them";
  constexpr int kWidth = 256;
  constexpr int kOutputs = 150 + 37;
  const Input input(device(), random(), 3, kWidth);
  const std::array matrices = {device().Load(RandomWeights(random(), kQ4_K, 150, kWidth)),
                               device().Load(RandomWeights(random(), kBF16, 37, kWidth))};
  const float* biases = device().Upload(RandomNormal(random(), kOutputs));
  for (const int rows : {1, 3}) {
    const Rows apart = device().FilledRows(rows, kOutputs, NAN);
    device()->NormGemm(rows, input.normed, matrices, apart);
    device()->Apply({rows}, rowwise::AddBiases{apart, biases});
    const Rows fused = device().FilledRows(rows, kOutputs, NAN);
    ASSERT_TRUE(device()->FuseBiases(rows, input.normed, matrices, fused, biases));
    EXPECT_EQ(device().Download(fused, rows), device().Download(apart, rows));
  }
}

TEST_P(OpsTest, GivesEachMatrixItsOwnScale) {
  CheckNormGemm(device(), random(), rounding(), 320,
                {{kNVFP4, 128}, {kQ8_0, 32}, {kNVFP4, 40}, {kF8_E4M3, 64}, {kF8_E4M3, 3}},
                batches());
  CheckFeedForward(device(), random(), rounding(), {kNVFP4, kF8_E4M3, kNVFP4, 320, 192, 96},
                   batches());
  Open({.rows = 4, .hidden = 16384}, 3);
  CheckNormGemm(device(), random(), rounding(), 16384, {{kF8_E4M3, 5}}, std::array{1, 4});
}

TEST_P(OpsTest, NormGemmTakesRealShapes) {
  const std::span sizes(kBatchSizes, is_slow() ? 2 : 8);
  CheckNormGemm(device(), random(), rounding(), 2048, {{kQ4_K, 4096}, {kQ4_K, 512}, {kQ6_K, 512}},
                sizes);
  CheckNormGemm(device(), random(), rounding(), 256, {{kQ6_K, 151936}}, std::array{1, 5});
}

// A GPU takes the rows in several bands of tiles, and cuts the last matrices' K into splits.
TEST_P(OpsTest, NormGemmTakesLongPromptsAndManyMatrices) {
  if (GetParam() != "Cuda") GTEST_SKIP() << "the CPU has no other kernels for these";
  Open({.rows = 1200, .hidden = 1024}, 3);
  CheckNormGemm(device(), random(), rounding(), 256, {{kQ4_K, 300}, {kF16, 260}},
                std::array{33, 97, 1200});
  CheckNormGemm(device(), random(), rounding(), 1024, std::vector<Shape>(8, {kQ8_0, 18}),
                std::array{33, 129});
}

// A GeForce accumulates in float16, which these rows' sums overflow or underflow.
TEST_P(OpsTest, GemmKeepsTheSumsOfHugeAndTinyRows) {
  constexpr int kRows = 70;
  constexpr int kWidth = 512;
  constexpr int kOutputs = 300;
  Open({.rows = kRows, .hidden = kWidth, .operand_width = kWidth}, 3);
  std::vector<float> input = RandomActivations(random(), kRows, kWidth);
  for (int i = 0; i < kWidth; ++i) {
    input[3 * kWidth + i] = std::copysign(60000.0F, input[3 * kWidth + i]);
    input[4 * kWidth + i] *= 1e-3F;
  }
  const Weights weights = RandomWeights(random(), kQ8_0, kOutputs, kWidth);
  const Operand operand = device()->NewOperand(kWidth);
  device()->Apply({kRows}, rowwise::Pack{{device().Upload(input), kWidth}, kWidth, 0, operand});
  const Rows out = device().FilledRows(kRows, kOutputs, 0);
  device()->Gemm(kRows, operand, device().Load(weights), {out, true});
  EXPECT_TABLE(device().Download(out, kRows), kOutputs,
               Multiply(weights, Exactly(input, kWidth), rounding()), "Gemm");
}

// The first is how DeepSeek-V4 mixes its hyper-connections. A GPU has no room to stage such rows,
// and must still keep the precision of float32.
TEST_P(OpsTest, NormGemmTakesVeryWideFloatMatricesInFloat32) {
  constexpr int kWidth = 16384;
  Open({.rows = 16, .hidden = kWidth, .dense_width = kWidth}, 3);
  CheckNormGemm(device(), random(), kFloat32Rounding, kWidth, {{kF32, 24}}, std::array{1, 4, 16});
  CheckNormGemm(device(), random(), kFloat32Rounding, kWidth - 32, {{kBF16, 3}, {kF16, 5}},
                std::array{1, 2, 16});
  CheckFeedForward(device(), random(), rounding(), {kF32, kF32, kBF16, 32, 10240, 20},
                   std::array{1, 3, 16});
}

TEST_P(OpsTest, BatchedGemmGivesEachOperandItsOwnMatrix) {
  constexpr int kWidth = 256;
  constexpr int kOutputs = 36;
  constexpr std::array kTypes = {kQ8_0, kQ8_0, kQ4_K, kQ8_0, kQ6_K, kBF16, kQ8_0,  kQ8_0, kQ8_0,
                                 kQ8_0, kQ8_0, kQ8_0, kF16,  kF16,  kF16,  kNVFP4, kNVFP4};
  constexpr int64_t kStrideBytes = int64_t{kWidth} * kOutputs * 2;
  constexpr int kCount = kTypes.size();
  Open({.rows = 140, .hidden = kWidth, .operand_width = kCount * kWidth}, 3);
  for (const int rows : {1, 3, 4, 5, 40, 140}) {
    std::vector<float> inputs(size_t{1} * rows * kCount * kWidth);
    std::byte* memory = device().Allocate(kCount * kStrideBytes);
    std::vector<Matrix> matrices;
    Table expected(rows);
    for (const WeightType type : kTypes) {
      const std::vector<float> input = RandomActivations(random(), rows, kWidth);
      for (size_t i = 0; i < input.size(); ++i) {
        inputs[(i / kWidth * kCount + matrices.size()) * kWidth + i % kWidth] = input[i];
      }
      const Weights weights = RandomWeights(random(), type, kOutputs, kWidth);
      matrices.push_back(
          device()->LoadMatrix(weights.View(), memory + matrices.size() * kStrideBytes));
      matrices.back().scale = weights.scale;
      const Table part = Multiply(weights, Exactly(input, kWidth), rounding());
      for (int row = 0; row < rows; ++row) {
        expected[row].insert(expected[row].end(), part[row].begin(), part[row].end());
      }
    }
    const Operand first = device()->NewOperand(kWidth);
    device()->Apply(
        {rows},
        rowwise::Pack{{device().Upload(inputs), kCount * kWidth}, kCount * kWidth, 0, first});
    const Rows out = device().FilledRows(rows + 1, kCount * kOutputs, kUntouched);
    device()->BatchedGemm(rows, first, matrices, out);
    EXPECT_TABLE(device().Download(out, rows + 1), out.width,
                 FirstRows(expected, rows, Row(out.width, {kUntouched, 0})),
                 absl::StrFormat("BatchedGemm, %d rows", rows));
  }
}

TEST_P(OpsTest, NormGemmKeepsZeroRowsZero) {
  for (const WeightType type : {kQ4_K, kQ8_0, kF16}) {
    for (const int rows : {1, 5, 70}) {
      const Matrix matrix = device().Load(RandomWeights(random(), type, 16, 256));
      const Normed input = {device().FilledRows(rows, 256, 0), device().FilledRows(1, 256, 1).data,
                            kEpsilon};
      const Rows out = device().FilledRows(rows, 16, NAN);
      device()->NormGemm(rows, input, {&matrix, 1}, out);
      EXPECT_TABLE(device().Download(out, rows), 16, Table(rows, Row(16)),
                   absl::StrFormat("%s, %d rows", FormatOf(type).name, rows));
    }
  }
}

TEST_P(OpsTest, LoadsAnUnalignedViewOfAMatrix) {
  for (const WeightType type : {kQ6_K, kMXFP4, kBF16}) {
    const Weights view = RandomWeights(random(), type, 21, 512);
    const int64_t row_bytes = WeightBytes(type, 512);
    const int64_t stride = WeightBytes(type, 768);
    std::vector<std::byte> file(1 + 21 * stride, std::byte{0xFF});
    for (int row = 0; row < 21; ++row) {
      std::copy_n(&view.bytes[row * row_bytes], row_bytes, &file[1 + row * stride]);
    }
    const Matrix matrix =
        device()->LoadMatrix({&file[1], stride, type, 21, 512}, device().Allocate(21 * row_bytes));
    const Input input(device(), random(), 1, 512);
    const Rows out = device().FilledRows(1, 21, NAN);
    device()->NormGemm(1, input.normed, {&matrix, 1}, out);
    EXPECT_TABLE(device().Download(out, 1), 21, Multiply(view, input.expected, rounding()),
                 FormatOf(type).name);
  }
}

TEST_P(OpsTest, GatesEveryFormat) {
  for (const WeightFormat& format : kWeightFormats) {
    CheckFeedForward(device(), random(), rounding(),
                     {format.type, format.type, kF32, WidthsFor(format.type)[1], 96, 32},
                     batches());
  }
}

TEST_P(OpsTest, GemmAccumulatesEveryFormat) {
  for (const WeightFormat& format : kWeightFormats) {
    for (const int width : {WidthsFor(format.type)[0], CutWeights(format.type) < 256 ? 576 : 768}) {
      CheckFeedForward(device(), random(), rounding(), {kF32, kF32, format.type, 32, width, 44},
                       batches());
    }
  }
}

TEST_P(OpsTest, FeedsForwardWithMixedFormats) {
  for (const FeedForward& f : {FeedForward{kQ4_K, kIQ4_XS, kQ6_K, 256, 512, 256},
                               FeedForward{kF16, kQ8_0, kQ5_1, 96, 160, 96},
                               FeedForward{kQ4_0, kBF16, kBF16, 160, 96, 160}}) {
    CheckFeedForward(device(), random(), rounding(), f, kBatchSizes);
  }
}

TEST_P(OpsTest, FeedsForwardWithRealShapes) {
  const std::span sizes(kBatchSizes, is_slow() ? 2 : 7);
  CheckFeedForward(device(), random(), rounding(), {kBF16, kBF16, kBF16, 576, 1536, 576}, sizes);
  CheckFeedForward(device(), random(), rounding(), {kQ4_K, kQ4_K, kQ6_K, 2048, 6144, 2048}, sizes);
}

TEST_P(OpsTest, LimitsGatesAndUps) {
  constexpr WeightType kType = WeightType::kQ8_0;
  CheckFeedForward(device(), random(), rounding(), {kType, kType, kType, 256, 96, 40, 0.5F},
                   batches());
}

}  // namespace
}  // namespace yoke::testing
