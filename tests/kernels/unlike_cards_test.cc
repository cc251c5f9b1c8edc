// Ranks that compute the same product must get the same bits, or near a tie they would choose
// different experts.
#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#include "kernels/miss_channel.h"
#include "tests/kernels/ops_fixture.h"
#include "tests/stand_in_card/stand_in_card.h"

namespace yoke::testing {
namespace {

using enum WeightType;

constexpr int kMostRows = 70;
constexpr int kMostWidth = 16384;

class UnlikeCudaCardsTest : public ::testing::Test {
 protected:
  void SetUp() override {
    const absl::Status status = MakeCudaBackend("").status();
    if (absl::IsNotFound(status)) GTEST_SKIP() << status;
  }

  static Device Open(const CardDifferences& differences) {
    const StandInCard card(differences);
    return {MakeCudaBackend("").value(),
            {.rows = kMostRows,
             .hidden = kMostWidth,
             .experts = 64,
             .experts_per_row = 4,
             .expert_width = 32}};
  }

  static std::vector<float> Product(Device& device, int rows, WeightType type, int outputs,
                                    int width) {
    Random random(1);
    const Matrix matrix = device.Load(RandomWeights(random, type, outputs, width));
    const Rows input = {device.Upload(RandomActivations(random, rows, width)), width};
    const Rows out = device.FilledRows(rows, outputs, 0);
    device->NormGemm(rows, {input, nullptr, kEpsilon}, {&matrix, 1}, out);
    return device.Download(out, rows);
  }

  // Each row's experts and their weights, as the host is told them. The router's rows differ so
  // little that every choice is a near tie.
  static std::vector<float> Choices(const CardDifferences& card, int rows, int width,
                                    bool serves_unlike_devices) {
    Device device = Open(card);
    constexpr int kExperts = 64;
    constexpr int kPerRow = 4;
    Random random(2);
    const std::vector<float> common = RandomNormal(random, width, 0, 0.02F);
    std::vector<float> router = RandomNormal(random, int64_t{kExperts} * width, 0, 1e-6F);
    for (size_t i = 0; i < router.size(); ++i) router[i] += common[i % width];
    const auto bytes = std::as_bytes(std::span(router));
    const Matrix logits = device.Load({kF32, kExperts, width, {bytes.begin(), bytes.end()}});
    const Normed input = {
        {device.Upload(RandomActivations(random, rows, width)), width}, nullptr, kEpsilon};

    // No expert has a slot, so every choice is a miss.
    const MissRequest request = {
        .channel = device.Upload(std::vector<MissChannel>(1)),
        .state = device.Upload(std::vector{MissState{.most_unasked_misses = kExperts}}),
        .missed = device.Upload(std::vector<MissedPair>(size_t{1} * rows * kPerRow)),
        .inputs = device.FilledRows(rows, width, 0),
        .end_held = kExperts,
        .format = 1};
    const Batch batch = device.MakeBatch(std::vector<RowPlace>(rows, {0, 0}), 0);
    const Router rule = {
        .logits = logits, .rule = {kPerRow}, .serves_unlike_devices = serves_unlike_devices};
    device->RequestExperts(
        batch, input, device->Route(batch, input, rule),
        {.slots = device.Upload(std::vector<const std::byte*>(kExperts)), .width = 32}, request);
    std::vector<float> found(size_t{1} * rows * kExperts);
    for (const MissedPair pair : device.Download(request.missed, int64_t{rows} * kPerRow)) {
      found.at((pair.row_number - 1) * kExperts + pair.expert) = pair.weight;
    }
    return found;
  }
};

TEST_F(UnlikeCudaCardsTest, OfOneGenerationBlendHyperConnectionsToTheSameBits) {
  Device large = Open({.multiprocessors = 170});
  Device small = Open({.multiprocessors = 28});
  for (const auto& [type, outputs, width] : {std::tuple{kQ8_0, 324, 10240},
                                             {kQ8_0, 10240, 320},
                                             {kF32, 24, 16384},
                                             {kQ8_0, 4096, 2048}}) {
    for (const int rows : {1, 3, 8, 64, kMostRows}) {
      EXPECT_TRUE(Product(large, rows, type, outputs, width) ==
                  Product(small, rows, type, outputs, width))
          << rows << " rows, " << width << " -> " << outputs;
    }
  }
}

// On Hopper, the lone block takes more tiles than it looks up at once.
TEST_F(UnlikeCudaCardsTest, MultiplyManyTilesToTheSameBits) {
  Device large = Open({});
  Device small = Open({.multiprocessors = 1});
  EXPECT_TRUE(Product(large, kMostRows, kQ8_0, 70000, 160) ==
              Product(small, kMostRows, kQ8_0, 70000, 160));
}

TEST_F(UnlikeCudaCardsTest, ChooseTheSameExpertsWhateverTheirSharedMemory) {
  const CardDifferences smaller = {.multiprocessors = 28};
  const CardDifferences older = {.multiprocessors = 28, .shared_bytes = 64 * 1024};
  for (const int width : {2048, 8192}) {
    for (const int rows : {1, 8, kMostRows}) {
      for (const bool unlike : {false, true}) {
        EXPECT_EQ(Choices({}, rows, width, unlike),
                  Choices(unlike ? older : smaller, rows, width, unlike))
            << rows << " x " << width;
      }
    }
  }
}

}  // namespace
}  // namespace yoke::testing
#endif
