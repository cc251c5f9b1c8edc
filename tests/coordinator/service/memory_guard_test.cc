// tests/e2e/test_memory.py has the server under a memory limit.
#include "coordinator/memory/memory_guard.h"

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <memory>
#include <nlohmann/json.hpp>
#include <vector>

#include "common/base/arithmetic.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using testing::FailsWith;

class MemoryGuardTest : public ::testing::Test {
 protected:
  MemoryGuardTest() { getrlimit(RLIMIT_DATA, &usual_); }
  ~MemoryGuardTest() override { setrlimit(RLIMIT_DATA, &usual_); }

  void SetUp() override {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "a sanitizer's allocator ends the process when memory is short";
#endif
  }

  void Spare(int64_t bytes) {
    std::ifstream statm("/proc/self/statm");
    int64_t data_pages = 0;  // The sixth number.
    for (int i = 0; i < 6; ++i) statm >> data_pages;
    const rlimit limit = {static_cast<rlim_t>(data_pages * getpagesize() + bytes), usual_.rlim_max};
    ASSERT_EQ(setrlimit(RLIMIT_DATA, &limit), 0);
  }

  rlimit usual_ = {};
  std::vector<std::vector<char>> blocks_;
};

TEST_F(MemoryGuardTest, SmallAllocationsAreStoppedWhileOthersStillHaveRoom) {
  Spare(60 * kMib);
  EXPECT_THAT(Guarded([&]() -> absl::Status {
                while (true) blocks_.emplace_back(1000);
              }),
              FailsWith("no memory"));
  EXPECT_GT(blocks_.size(), 20'000);
  EXPECT_NO_THROW(blocks_.emplace_back(16 * kMib));
}

TEST_F(MemoryGuardTest, RecyclingMemoryIsNeverRefused) {
  Spare(10 * kMib);
  const auto recycle = [&] {
    for (int i = 0; i < 1000; ++i) blocks_ = {std::vector<char>(100'000)};
    return absl::OkStatus();
  };
  EXPECT_TRUE(Guarded(recycle).ok());
}

TEST_F(MemoryGuardTest, DestroyingJsonNeedsNeitherMemoryNorStack) {
  Json deep = "a string that is too long to lie within its object";
  for (int i = 0; i < 100'000; ++i) {
    Json outer = i % 2 == 0 ? Json::array({1, nullptr}) : Json({{"a", {1, 2}}, {"b", nullptr}});
    outer.back() = std::move(deep);
    deep = std::move(outer);
  }
  auto value = std::make_unique<Json>(Json::array_t(4'000'000));
  value->front() = std::move(deep);
  Spare(kMib);
  value.reset();
  EXPECT_NO_THROW(blocks_.emplace_back(60'000'000));
}

}  // namespace
}  // namespace yoke
