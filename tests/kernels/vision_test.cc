// The ops of the vision encoder, against their definitions in double precision.
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/rowwise/row_op.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

using Expected = std::function<double(int row, int column)>;

struct Patch {
  int row, column;
};

std::vector<Patch> PatchesOf(ImageGrid grid) {
  std::vector<Patch> patches;
  for (int y = 0; y < 2 * grid.height; y += 2) {
    for (int x = 0; x < 2 * grid.width; x += 2) {
      patches.insert(patches.end(), {{y, x}, {y, x + 1}, {y + 1, x}, {y + 1, x + 1}});
    }
  }
  return patches;
}

class VisionTest : public OpsTest {
 protected:
  void SetUp() override { Open({.rows = 512, .operand_width = 1152}, 3); }

  Rows Unpack(const Operand& operand, int rows) {
    const Rows out = device().FilledRows(rows, operand.width, NAN);
    device()->Gemm(rows, operand, device().Load(IdentityWeights(operand.width)), {out, false});
    return out;
  }

  // Beside `slack`, a value may be rounded to an operand, and a few dozen times in float32.
  void Check(Rows actual, int rows, const Expected& expected, double slack = 0) {
    const std::vector<float> values = device().Download(actual, rows);
    for (int i = 0; i < rows * actual.width; ++i) {
      const double wanted = expected(i / actual.width, i % actual.width);
      ASSERT_NEAR(
          values[i], wanted,
          slack + rounding() * std::abs(wanted) + 64 * kFloat32Rounding * (1 + std::abs(wanted)))
          << "row " << i / actual.width << " of " << rows << ", column " << i % actual.width
          << " of " << actual.width;
    }
  }

  void CheckAttention(PatchHeads heads, ImageGrid grid);
};

TEST_P(VisionTest, CutsPatchesInTheOrderOfTheirTokens) {
  constexpr ImageGrid kGrid = {2, 3};
  constexpr int kSide = 8;
  constexpr int kFirst = 4;
  std::vector<uint8_t> pixels(size_t{3} * kSide * kSide * kTokenPatches * kGrid.tokens());
  for (uint8_t& value : pixels) value = random()();
  const std::vector<Patch> patches = PatchesOf(kGrid);
  const int rows = static_cast<int>(patches.size()) - kFirst;
  const rowwise::CutPatches cut = {device().Upload(pixels),
                                   kGrid,
                                   kFirst,
                                   kSide,
                                   {0.5, 0.25, 0},
                                   {1, 0.5, 2},
                                   device()->NewOperand(3 * kSide * kSide)};
  device()->Apply({rows}, cut);
  Check(Unpack(cut.out, rows), rows, [&](int row, int i) {
    const int channel = i / (kSide * kSide);
    const int y = patches[kFirst + row].row * kSide + i / kSide % kSide;
    const int x = patches[kFirst + row].column * kSide + i % kSide;
    const double value = pixels[(y * 2 * kGrid.width * kSide + x) * 3 + channel];
    return (value / 255 - cut.means[channel]) / cut.deviations[channel];
  });
}

TEST_P(VisionTest, StretchesATableOverThePatches) {
  constexpr int kSide = 5;
  constexpr int kWidth = 300;
  const std::vector<float> table = RandomNormal(random(), int64_t{kSide} * kSide * kWidth);
  for (const ImageGrid grid : {ImageGrid{1, 1}, {1, 7}, {6, 2}}) {
    const std::vector<Patch> patches = PatchesOf(grid);
    const int rows = static_cast<int>(patches.size()) - 1;
    const Rows out = device().FilledRows(rows, kWidth, NAN);
    device()->Apply({rows}, rowwise::PlacePatches{device().Upload(table), kSide, grid, 1, out});
    Check(out, rows, [&](int row, int i) {
      const auto share = [](int place, int tokens, int entry) {
        return std::max(1 - std::abs(place * (kSide - 1.0) / (2 * tokens - 1) - entry), 0.0);
      };
      double sum = 0;
      for (int entry = 0; entry < kSide * kSide; ++entry) {
        sum += share(patches[row + 1].row, grid.height, entry / kSide) *
               share(patches[row + 1].column, grid.width, entry % kSide) *
               table[entry * kWidth + i];
      }
      return sum;
    });
  }
}

TEST_P(VisionTest, NormsRowsAndJoinsThemInFours) {
  constexpr int kRows = 20;
  constexpr int kWidth = 288;
  const std::vector<float> values = RandomNormal(random(), int64_t{kRows} * kWidth, 3, 2);
  const std::vector<float> scales = RandomNormal(random(), kWidth);
  const std::vector<float> biases = RandomNormal(random(), kWidth);
  const Operand out = device()->NewOperand(4 * kWidth);
  device()->Apply({kRows}, rowwise::LayerNorm{{device().Upload(values), kWidth},
                                              device().Upload(scales),
                                              device().Upload(biases),
                                              kEpsilon,
                                              out});
  Check(Unpack(out, kRows / 4), kRows / 4, [&](int row, int column) {
    const float* x = values.data() + int64_t{4 * row + column / kWidth} * kWidth;
    const double mean = std::accumulate(x, x + kWidth, 0.0) / kWidth;
    double squares = 0;
    for (int i = 0; i < kWidth; ++i) squares += (x[i] - mean) * (x[i] - mean);
    const int i = column % kWidth;
    return (x[i] - mean) / std::sqrt(squares / kWidth + kEpsilon) * scales[i] + biases[i];
  });
}

TEST_P(VisionTest, ActivatesInBothFormsAndPads) {
  constexpr int kRows = 9;
  constexpr int kWidth = 264;
  const std::vector<float> values = RandomNormal(random(), int64_t{kRows} * kWidth, 0, 3);
  const std::vector<float> biases = RandomNormal(random(), kWidth);
  for (const bool is_exact : {false, true}) {
    const Operand out = device()->NewOperand(RoundUp(kWidth, kGroupWeights));
    device()->Apply(
        {kRows},
        rowwise::Gelu{{device().Upload(values), kWidth}, device().Upload(biases), is_exact, out});
    Check(Unpack(out, kRows), kRows, [&](int row, int i) {
      const double x = i < kWidth ? double{values[row * kWidth + i]} + biases[i] : 0;
      const double near = std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x));
      return x / 2 * (1 + (is_exact ? std::erf(x / std::sqrt(2)) : near));
    });
  }
}

TEST_P(VisionTest, AddsBiasesAndRepeatsRows) {
  constexpr int kRows = 3;
  constexpr int kWidth = 2600;
  const std::vector<float> values = RandomNormal(random(), int64_t{kRows} * kWidth);
  const std::vector<float> biases = RandomNormal(random(), kWidth);
  const Rows rows = {device().Upload(values), kWidth};
  const Rows out = device().FilledRows(kRows, 4 * kWidth, NAN);
  device()->Apply({kRows}, rowwise::AddBiases{rows, device().Upload(biases)});
  device()->Apply({kRows}, rowwise::RepeatRows{rows, out});
  Check(out, kRows,
        [&](int row, int i) { return values[row * kWidth + i % kWidth] + biases[i % kWidth]; });
}

// A row's queries, keys and values with their biases, and the first two turned.
std::vector<double> Turned(const float* qkv, const std::vector<float>& biases, Patch patch,
                           int width) {
  std::vector<double> row(biases.begin(), biases.end());
  for (size_t i = 0; i < row.size(); ++i) row[i] += qkv[i];
  const int quarter = width / 4;
  for (size_t head = 0; head < row.size() / 3 * 2; head += width) {
    for (int i = 0; i < 2 * quarter; ++i) {
      const double angle = (i < quarter ? patch.row : patch.column) *
                           std::pow(10000, -static_cast<double>(i % quarter) / quarter);
      double& x = row[head + i];
      double& y = row[head + i + width / 2];
      std::tie(x, y) = std::pair(x * std::cos(angle) - y * std::sin(angle),
                                 x * std::sin(angle) + y * std::cos(angle));
    }
  }
  return row;
}

std::vector<double> Attended(const std::vector<std::vector<double>>& rows, int query, int width) {
  const size_t hidden = rows[0].size() / 3;
  std::vector<double> result(hidden);
  for (size_t head = 0; head < hidden; head += width) {
    const double* own = &rows[query][head];
    double total = 0;
    for (const std::vector<double>& row : rows) {
      const double weight = std::exp(
          std::inner_product(own, own + width, &row[hidden + head], 0.0) / std::sqrt(width));
      total += weight;
      for (size_t i = head; i < head + width; ++i) result[i] += weight * row[2 * hidden + i];
    }
    for (size_t i = head; i < head + width; ++i) result[i] /= total;
  }
  return result;
}

void VisionTest::CheckAttention(PatchHeads heads, ImageGrid grid) {
  constexpr int kBand = 2 * kPageTokens;
  const std::vector<Patch> patches = PatchesOf(grid);
  heads.patches = static_cast<int>(patches.size());
  const int width = 3 * heads.count * heads.width;
  const std::vector<float> values = RandomNormal(random(), int64_t{heads.patches} * width);
  const std::vector<float> biases = RandomNormal(random(), width);
  const Rows qkv = {device().Upload(values), width};
  std::vector<std::vector<double>> rows;
  rows.reserve(patches.size());
  for (int64_t i = 0; const Patch patch : patches) {
    rows.push_back(Turned(&values[i++ * width], biases, patch, heads.width));
  }
  for (int first = 0; first < heads.patches; first += kBand) {
    device()->Apply({std::min(kBand, heads.patches - first)},
                    rowwise::StorePatchHeads{
                        {RowOf(qkv, first), width}, device().Upload(biases), grid, first, heads});
  }
  for (int first = 0; first < heads.patches; first += kBand) {
    const int count = std::min(kBand, heads.patches - first);
    std::vector<std::vector<double>> expected(count);
    for (int row = 0; row < count; ++row) expected[row] = Attended(rows, first + row, heads.width);
    // Scores and values have deviations of up to 2, and rounding to float16 moves each by a part in
    // 2^11 of that at most.
    Check(
        Unpack(device()->AttendPatches(heads, first, count), count), count,
        [&](int row, int i) { return expected[row][i]; }, 2 * 2 * kDeviations * kFloat16Rounding);
  }
}

TEST_P(VisionTest, EachPatchAttendsToAllWhateverTheLastImageLeft) {
  for (const auto& [count, width] : {std::pair(4, 72), {8, 4}, {2, 80}, {1, 128}}) {
    auto* data = reinterpret_cast<uint16_t*>(device().Allocate(PatchHeadsBytes(5 * 9 * 4, count)));
    for (const ImageGrid grid : {ImageGrid{5, 9}, {1, 1}, {4, 4}, {17, 1}}) {
      CheckAttention({.data = data, .count = count, .width = width}, grid);
    }
    device().Release();
  }
}

TEST_P(VisionTest, HeadsTurnByTheirCoordinatesAmongImages) {
  constexpr int kPairs = 8;
  // Two tokens of text, an image of 2 by 3, one of text, an image of 2 by 1, and one of text.
  const std::vector<Coordinates> wanted = {{0, 0, 0}, {1, 1, 1}, {2, 2, 2}, {2, 2, 3},
                                           {2, 2, 4}, {2, 3, 2}, {2, 3, 3}, {2, 3, 4},
                                           {5, 5, 5}, {6, 6, 6}, {6, 7, 6}, {8, 8, 8}};
  const int rows = static_cast<int>(wanted.size());
  std::vector<ImageSpan> spans(ImageSpans::kSlotStride);
  spans.insert(spans.end(), {{9, 6, {2, 1}}, {2, 2, {2, 3}}, {}});
  std::vector<RowPlace> places(rows);
  for (int i = 0; i < rows; ++i) places[i] = {1, i};
  const Rows out = device().FilledRows(rows, 2 * kPairs, 1);
  rowwise::PrepareHeads heads = {.images = {device().Upload(spans)}};
  heads.Add({.heads = {out, 1, 2 * kPairs},
             .rope = {.frequencies = device().Upload(std::vector<float>(kPairs, 0.25F)),
                      .count = kPairs,
                      .row_pairs = 2,
                      .column_pairs = 1}});
  device()->Apply(device().MakeBatch(places, 0), heads);
  Check(out, rows, [&](int row, int i) {
    const auto [t, y, x] = wanted[row];
    const double angle = 0.25 * std::array{t, y, x, t, y, t, t, t}[i % kPairs];
    return std::cos(angle) + (i < kPairs ? -1 : 1) * std::sin(angle);
  });
}

INSTANTIATE_TEST_SUITE_P(, VisionTest, ::testing::ValuesIn(kBackends), NameOfBackend);

}  // namespace
}  // namespace yoke::testing
