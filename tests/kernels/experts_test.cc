// Route, MoeGateUp and MoeDown.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "tests/kernels/ops_fixture.h"
#include "tests/stand_in_card/stand_in_card.h"

namespace yoke::testing {
namespace {

using enum WeightType;

struct Layer {
  WeightType gate, up, down;
  int hidden, width;
  int experts = 8;
  int per_row = 2;
  WeightType router = kF32;
  int absent_every = 0;  // Every n-th expert has a null slot.
  bool padded = false;   // Row 1 is a padding row.
  bool tied = false;     // All logits are equal.
  // Every fifth output of expert 1, whose down matrix must be F32, is multiplied by this.
  float outlier = 1;
  bool serves_unlike_devices = false;
};

void ScaleEveryFifthRow(Weights& floats, float factor) {
  for (int row = 0; row < floats.rows; row += 5) {
    std::vector<float> values = floats.Row(row);
    for (float& value : values) value *= factor;
    const size_t bytes = values.size() * sizeof(float);
    std::memcpy(&floats.bytes[row * bytes], values.data(), bytes);
  }
}

// A layer on the device, and the expected output for the most rows that it will be given.
class LayerCheck {
 public:
  LayerCheck(Device& device, Random& random, double rounding, const Layer& layer, int rows)
      : device_(device), layer_(layer) {
    std::vector<Expert> experts;
    experts.reserve(layer.experts);
    for (int id = 0; id < layer.experts; ++id) {
      experts.push_back({RandomWeights(random, layer.gate, layer.width, layer.hidden),
                         RandomWeights(random, layer.up, layer.width, layer.hidden),
                         RandomWeights(random, layer.down, layer.hidden, layer.width),
                         layer.absent_every == 0 || id % layer.absent_every != 0});
    }
    if (layer.outlier != 1) ScaleEveryFifthRow(experts[1].down, layer.outlier);
    Weights router = RandomWeights(random, layer.router, layer.experts, layer.hidden);
    if (layer.tied) std::ranges::fill(router.bytes, std::byte{0});
    const std::vector<float> norm = RandomNormal(random, layer.hidden, 1, 0.2F);

    Table normed;
    Table logits;
    while (std::ssize(normed) < rows) {
      const std::vector<float> row = RandomActivations(random, 1, layer.hidden);
      const Table row_normed = RmsNorm(Exactly(row, layer.hidden), norm, kEpsilon);
      const Row row_logits = Multiply(router, row_normed, rounding)[0];
      if (IsNearTie(row_logits, layer.per_row)) continue;
      input_.insert(input_.end(), row.begin(), row.end());
      normed.push_back(row_normed[0]);
      logits.push_back(row_logits);
    }
    output_ = RunMoe(normed, logits, experts, layer.per_row, rounding);
    experts_ = device.Load(experts);
    router_ = {device.Load(router), {layer.per_row}};
    router_.serves_unlike_devices = layer.serves_unlike_devices;
    norm_ = device.Upload(norm);
  }

  // As in a model, the sum goes to the rows that were the input.
  void Check(int rows, bool keep) {
    const int decode_rows = rows <= 16 ? rows : 3;
    std::vector<RowPlace> places(rows);
    for (int row = 0; row < rows; ++row) places[row] = {std::min(row, decode_rows), row};
    std::vector<float> input(input_.begin(), input_.begin() + int64_t{rows} * layer_.hidden);
    const float scale = keep ? 0.5F : 1;
    Table expected = AddTo(Exactly(input, layer_.hidden), {output_.begin(), output_.begin() + rows},
                           keep, scale);
    if (layer_.padded && rows > 1) {
      places[1] = {};
      std::fill_n(input.begin() + layer_.hidden, layer_.hidden, NAN);
      expected[1].clear();
    }
    const Batch batch = device_.MakeBatch(places, decode_rows);
    const Rows residual = {device_.Upload(input), layer_.hidden};
    const Routing routing = device_->Route(batch, {residual, norm_, kEpsilon}, router_);
    const Operand gated = device_->MoeGateUp(batch, routing, experts_);
    device_->MoeDown(batch, routing, gated, experts_, {residual, keep, scale});
    EXPECT_TABLE(
        device_.Download(residual, rows), layer_.hidden, expected,
        absl::StrFormat("%d of %d experts %s, %s, %s, router %s, %d rows, %d -> %d, keep %d",
                        layer_.per_row, layer_.experts, FormatOf(layer_.gate).name,
                        FormatOf(layer_.up).name, FormatOf(layer_.down).name,
                        FormatOf(layer_.router).name, rows, layer_.hidden, layer_.width, keep));
  }

  double LargestOutput() const {
    double largest = 0;
    for (const Row& row : output_) {
      for (const Estimate& output : row) largest = std::max(largest, std::abs(output.value));
    }
    return largest;
  }

  // The bits of the sum, when the experts run in waves that end at `ends`.
  std::vector<float> SumInWaves(int rows, const std::vector<int>& ends) {
    std::vector<RowPlace> places(rows);
    for (int row = 0; row < rows; ++row) places[row] = {0, row};
    const Batch batch = device_.MakeBatch(places, 0);
    const Rows residual = {device_.Upload(input_), layer_.hidden};
    const Routing routing = device_->Route(batch, {residual, norm_, kEpsilon}, router_);
    Experts wave = experts_;
    for (const int end : ends) {
      wave.end = end;
      RunMoe(*device_, batch, routing, wave, {residual, true, 0.7F});
      wave.first = end;
    }
    return device_.Download(residual, rows);
  }

 private:
  Device& device_;
  Layer layer_;
  std::vector<float> input_;
  Table output_;
  Experts experts_;
  Router router_;
  const float* norm_;
};

void CheckLayer(Device& device, Random& random, double rounding, const Layer& layer,
                std::span<const int> batches = kBatchSizes) {
  LayerCheck check(device, random, rounding, layer, batches.back());
  for (const int rows : batches) {
    check.Check(rows, true);
    if (rows < 300) check.Check(rows, false);
  }
  device.Release();
}

TEST_P(OpsTest, MixesExpertsOfEveryFormat) {
  for (const WeightFormat& format : kWeightFormats) {
    const WeightType type = format.type;
    const int cut = CutWeights(type);
    CheckLayer(device(), random(), rounding(),
               {type, type, type, cut < 256 ? 3 * cut : cut, cut < 256 ? 5 * cut : cut, 4},
               std::array{1, 4, 5, is_slow() ? 6 : 70});
  }
}

TEST_P(OpsTest, MixesExpertsOfMixedFormats) {
  CheckLayer(device(), random(), rounding(), {kQ4_K, kQ5_K, kQ6_K, 256, 256});
  CheckLayer(device(), random(), rounding(), {kIQ2_XS, kF16, kQ8_0, 256, 96});
  CheckLayer(device(), random(), rounding(), {kBF16, kMXFP4, kF16, 576, 32});
  CheckLayer(device(), random(), rounding(), {kF32, kF32, kIQ4_XS, 32, 768});
  CheckLayer(device(), random(), rounding(), {kQ8_0, kNVFP4, kF8_E4M3, 128, 96});
}

#ifdef YOKE_CUDA
// Their blocks have too many rows to stage them, and stream them instead.
TEST_P(OpsTest, MixesExpertsOnFewMultiprocessors) {
  for (const int shared_kib : {0, 64}) {
    const StandInCard card({.multiprocessors = 3, .shared_bytes = shared_kib * 1024});
    Open({.rows = 4, .hidden = 4096, .experts = 4, .experts_per_row = 2, .expert_width = 512}, 3);
    if (IsSkipped()) return;
    for (const Layer& layer :
         {Layer{kIQ3_XXS, kQ4_K, kQ6_K, 1024, 512, 4}, Layer{kMXFP4, kMXFP4, kIQ4_NL, 1056, 96, 4},
          Layer{kQ8_0, kQ8_0, kQ8_0, 4096, 64, 4}, Layer{kF32, kF32, kF16, 4096, 32, 4},
          Layer{kIQ3_S, kIQ3_XXS, kIQ3_S, 1024, 256, 4}}) {
      CheckLayer(device(), random(), rounding(), layer, std::array{1, 3, 4});
    }
  }
}
#endif

TEST_P(OpsTest, RoutesAmongAnyNumberOfExperts) {
  for (const auto& [experts, per_row] :
       {std::pair{1, 1}, {3, 3}, {32, 8}, {40, 1}, {128, 8}, {kMaxExperts, kMaxExpertsPerRow}}) {
    CheckLayer(device(), random(), rounding(), {kF16, kF16, kF16, 96, 32, experts, per_row});
  }
}

TEST_P(OpsTest, RoutesWithRoutersOfOtherFormats) {
  for (const WeightType router : {kF32, kF16, kBF16, kQ8_0, kQ4_K}) {
    Layer layer = {kF16, kQ8_0, kF16, 256, 32, 8, 2, router};
    CheckLayer(device(), random(), rounding(), layer);
    layer.serves_unlike_devices = true;
    CheckLayer(device(), random(), rounding(), layer);
  }
}

TEST_P(OpsTest, RoutesTiesToTheLowestExperts) {
  CheckLayer(device(), random(), rounding(),
             {.gate = kF16,
              .up = kF16,
              .down = kF16,
              .hidden = 64,
              .width = 32,
              .experts = 70,
              .per_row = 3,
              .tied = true});
}

TEST_P(OpsTest, SkipsAbsentExperts) {
  for (const WeightType type : {kF16, kQ4_0}) {
    for (const int absent_every : {2, 1}) {
      CheckLayer(device(), random(), rounding(),
                 {.gate = type,
                  .up = type,
                  .down = type,
                  .hidden = 96,
                  .width = 64,
                  .absent_every = absent_every});
    }
  }
}

TEST_P(OpsTest, KeepsPaddingRowsOutOfExperts) {
  for (const WeightType type : {kF16, kQ4_0}) {
    CheckLayer(device(), random(), rounding(),
               {.gate = type, .up = type, .down = type, .hidden = 96, .width = 64, .padded = true});
  }
}

TEST_P(OpsTest, MixesExpertsWhoseOutputsExceedFloat16) {
  LayerCheck check(device(), random(), rounding(),
                   {.gate = kF16,
                    .up = kF16,
                    .down = kF32,
                    .hidden = 96,
                    .width = 768,
                    .experts = 4,
                    .outlier = 2e5F},
                   300);
  ASSERT_GT(check.LargestOutput(), 65504);
  for (const int rows : kBatchSizes) check.Check(rows, true);
}

// The scheduler fails a request whose logits are not finite, so nothing may turn NaN into a number.
TEST_P(OpsTest, ANanInAnyMatrixOfAnExpertReachesTheSum) {
  constexpr int kWidth = 64;
  const std::vector<float> input = RandomActivations(random(), 300, kWidth);
  for (const auto part : {&Expert::gate, &Expert::up, &Expert::down}) {
    Expert expert = {RandomWeights(random(), kF32, kWidth, kWidth),
                     RandomWeights(random(), kF32, kWidth, kWidth),
                     RandomWeights(random(), kF32, kWidth, kWidth)};
    ScaleEveryFifthRow(expert.*part, NAN);
    const Experts experts = device().Load({&expert, 1});
    const Router router = {device().Load(RandomWeights(random(), kF32, 1, kWidth)), 1};
    for (const int rows : {1, 5, 300}) {
      const Batch batch = device().MakeBatch(std::vector<RowPlace>(rows, {0, 0}), 0);
      const Rows residual = {device().Upload(input), kWidth};
      const Routing routing = device()->Route(batch, {residual, nullptr, kEpsilon}, router);
      RunMoe(*device(), batch, routing, experts, {residual});
      EXPECT_TRUE(std::isnan(device().Download(residual, rows)[0])) << rows << " rows";
    }
  }
}

TEST_P(OpsTest, WavesOfExpertsGiveTheSameBitsWhereverTheyAreCut) {
  LayerCheck check(device(), random(), rounding(), {kQ8_0, kQ4_0, kF16, 96, 64, 12, 5}, 200);
  for (const int rows : {kMostRowsWithoutWaves + 1, 200}) {
    const std::vector<float> whole = check.SumInWaves(rows, {12});
    EXPECT_EQ(check.SumInWaves(rows, {1, 2, 7, 12}), whole) << rows;
    EXPECT_NE(check.SumInWaves(rows, {7}), whole) << rows;
  }
}

TEST_P(OpsTest, FetchesExpertsOfEveryFormatAsTheyAreLoaded) {
  for (const WeightFormat& format : kWeightFormats) {
    // Several tiles and a part of one, and more fetches than one launch takes.
    const int count = format.type == kQ2_K ? 70 : 1;
    const int width = CutWeights(format.type);
    const int hidden = width < 256 ? 17 * 64 : 256;
    const Expert expert = {RandomWeights(random(), format.type, width, hidden),
                           RandomWeights(random(), kQ8_0, width, hidden),
                           RandomWeights(random(), format.type, hidden, width), true};
    const Experts loaded = device().Load({&expert, 1});
    const int64_t bytes =
        loaded.down.offset_bytes + RoundUp<int64_t>(std::ssize(expert.down.bytes), kAlignmentBytes);
    const Buffer host = device()->AllocateHost(bytes).value();
    std::fill_n(host.get(), bytes, std::byte{0});
    std::ranges::copy(expert.gate.bytes, host.get() + loaded.gate.offset_bytes);
    std::ranges::copy(expert.up.bytes, host.get() + loaded.up.offset_bytes);
    std::ranges::copy(expert.down.bytes, host.get() + loaded.down.offset_bytes);
    std::vector<Fetch> fetches(count);
    for (Fetch& fetch : fetches) fetch = {host.get(), device().Allocate(bytes)};
    device()->FetchExperts(fetches, loaded, hidden);
    const std::vector<std::byte> expected =
        device().Download(device().Download(loaded.slots, 1)[0], bytes);
    for (const Fetch& fetch : fetches) {
      EXPECT_TRUE(device().Download(fetch.to, bytes) == expected) << format.name;
    }
    device().Release();
  }
}

TEST_P(OpsTest, MixesExpertsOfARealShape) {
  CheckLayer(device(), random(), rounding(), {kQ4_K, kQ4_K, kQ6_K, 2048, 768, 128, 8},
             {kBatchSizes, is_slow() ? 1U : 7U});
}

}  // namespace
}  // namespace yoke::testing
