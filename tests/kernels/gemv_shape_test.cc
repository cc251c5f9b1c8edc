// How the CUDA back end divides a GEMV among blocks, which needs no card.
#ifdef YOKE_CUDA
#include "kernels/cuda/gemm/gemv_shape.h"

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace yoke::cuda {
namespace {

constexpr std::array<DeviceTraits, 4> kCards = {{{68, kLeastSharedBytes, 75},
                                                 {82, 99 * 1024, 86},
                                                 {170, 99 * 1024, 120},
                                                 {132, 227 * 1024, 90}}};

// The router has already chosen the kernels by the time that the experts' batch is known.
TEST(GemvShapeTest, ExpertsThatFitForOneRowFitForMore) {
  std::mt19937 random(1);
  const auto draw = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  int fitting = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const auto draw_type = [&] { return kWeightFormats[draw(std::size(kWeightFormats)) - 1].type; };
    const Matrix routed = {nullptr, draw_type(), draw(8192), 256 * draw(12)};
    const std::array matrices = {routed, Matrix{nullptr, draw_type(), routed.rows, routed.columns}};
    const int branches = 1 + draw(kMaxExpertsPerRow);
    for (const DeviceTraits& card : kCards) {
      const auto choose = [&](int rows) {
        return ChooseGemvShape({matrices, false, branches, branches, 1, rows, rows}, card);
      };
      for (int rows = 1; rows <= 4; ++rows) {
        const std::optional<GemvShape> shape = choose(rows);
        ASSERT_EQ(shape.has_value(), choose(1).has_value()) << "trial " << trial;
        if (!shape) continue;
        ++fitting;
        ASSERT_LT(shape->shared_bytes, card.shared_bytes);
        ASSERT_LE(shape->block_rows[0], shape->threads) << "a thread finishes each row";
        ASSERT_GE(shape->branch_threads, kTeamLanes);
      }
    }
  }
  EXPECT_GT(fitting, 10000);
}

}  // namespace
}  // namespace yoke::cuda
#endif
