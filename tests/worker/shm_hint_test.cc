#include "worker/collectives/shm_hint.h"

#include <gmock/gmock.h>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

using ::testing::HasSubstr;

TEST(ShmHintTest, NamesTheSizeAndTheRemedyOnlyWhereTheyMayMatter) {
  const ShmRoom ample{4000 * kMib, 4096 * kMib};
  EXPECT_THAT(ShmHint("", ShmRoom{60 * kMib, 64 * kMib}),
              HasSubstr("/dev/shm, with 60 of 64 MiB free: enlarge it (for Docker, --shm-size"));
  EXPECT_THAT(ShmHint("cannot extend /dev/shm/nccl-a", ample), HasSubstr("4000 of 4096 MiB"));
  EXPECT_THAT(ShmHint("", std::nullopt), HasSubstr("/dev/shm, which is missing"));
  EXPECT_EQ(ShmHint("connection refused", ample), "");
}

}  // namespace
}  // namespace yoke
