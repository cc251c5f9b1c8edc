#include "worker/rates.h"

#include <iostream>

#include "tests/support/status_matchers.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"

namespace yoke::testing {
namespace {

auto IsBetween(double low, double high) {
  return ::testing::AllOf(::testing::Gt(low), ::testing::Lt(high));
}

// The bounds admit any card under a sanitizer, but not a kernel or a copy that never ran.
TEST(RatesTest, MeasuresACudaCard) {
  const absl::StatusOr<std::unique_ptr<Backend>> backend = MakeCudaBackend("");
  if (!backend.ok()) GTEST_SKIP() << backend.status();
  v1::Plan plan;
  plan.add_ranks()->set_gpu(0);
  ASSERT_OK_AND_ASSIGN(const v1::Rates rates, MeasureRates({**backend}, plan, {-1}));
  std::cout << rates.DebugString();
  ASSERT_EQ(rates.gpus_size(), 1);
  EXPECT_THAT(rates.gpus(0).vram_bytes_per_second(), IsBetween(1e7, 2e13));
  EXPECT_THAT(rates.gpus(0).pcie_bytes_per_second(), IsBetween(1e7, 1e12));
  EXPECT_THAT(rates.gpus(0).kernel_seconds(), IsBetween(2e-7, 0.1));
  EXPECT_EQ(rates.exchanges_size(), 0);
}

}  // namespace
}  // namespace yoke::testing
#endif
