#include "coordinator/topology/cuda_architectures.h"

#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::FailsWith;

absl::Status Check(const std::string& architectures, int capability) {
  v1::Gpu gpu;
  gpu.set_compute_capability(capability);
  return CheckCompiledFor(architectures, gpu);
}

TEST(CudaArchitecturesTest, PtxRunsOnLaterCardsAndMachineCodeWithinItsGeneration) {
  EXPECT_OK(Check("75", 120));
  EXPECT_OK(Check("80-real", 89));
  EXPECT_OK(Check("70,90a-real", 70));
  EXPECT_THAT(Check("80-real", 90), FailsWith("build with -DCMAKE_CUDA_ARCHITECTURES=90"));
  EXPECT_THAT(Check("90a-real", 100), FailsWith("this build is for 90a-real"));
  EXPECT_THAT(Check("86", 70), FailsWith("build with CUDA 12 and"));
  EXPECT_THAT(Check("86", 61), FailsWith("Yoke needs 7.0 (Volta) or later"));
}

}  // namespace
}  // namespace yoke
