#include "worker/cache/swap_space.h"

#include <sys/mman.h>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

bool IsResident(std::byte* page) {
  unsigned char flags = 0;
  EXPECT_EQ(mincore(page, 1, &flags), 0);
  return (flags & 1) != 0;
}

TEST(SwapSpaceTest, TakesRamOnlyAFewPiecesAheadOfItsUse) {
  constexpr int64_t kBlockBytes = 64 * kMib;
  const std::unique_ptr<Backend> backend = MakeCpuBackend({-1}).value();
  HostPools pools(*backend, 0, nullptr);
  std::byte* first = nullptr;
  {
    SwapSpace space = SwapSpace::Map(pools, "checkpoints", kBlockBytes, 20, -1).value();
    EXPECT_FALSE(IsResident(pools.all().front().data + kBlockBytes));
    first = space.Block(0);
  }
  std::byte* end = first + (kMaxPromptCheckpoints + 1) * kBlockBytes;
  EXPECT_TRUE(IsResident(end - HostPools::kPageBytes));
  EXPECT_FALSE(IsResident(end));
}

}  // namespace
}  // namespace yoke::testing
