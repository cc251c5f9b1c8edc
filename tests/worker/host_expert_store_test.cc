// Experts that lie outside the hot pool.
#include "worker/offload/host_expert_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "common/base/file_descriptor.h"
#include "tests/common/models/test_model.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/ranks.h"
#include "tests/worker/tiered_plan.h"

namespace yoke::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class ExpertHomesTest : public ::testing::Test {
 protected:
  absl::StatusOr<HostExpertStore> Load() {
    const v1::RankPlan& rank = plan_.ranks(0);
    ASSIGN_OR_RETURN(const RankLayout layout, LayOutRank(model_, plan_, 0));
    const LoadProgress progress;
    WeightLoader loader(*model_.files, *backend_, layout.weights.ExpertBytes(), progress);
    const std::vector<int> cpus = {-1};
    ASSIGN_OR_RETURN(std::shared_ptr<cpu::ThreadPool> threads, cpu::ThreadPool::Create(cpus));
    return HostExpertStore::Load(
        {*backend_, pools_, loader, model_, plan_, rank, layout, cpus, {}, {}}, std::move(threads));
  }

  void DropPageCache() const {
    const FileDescriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC));
    fsync(file.get());
    // Pages that are mapped would stay.
    const std::span<const std::byte> bytes = model_.files->mappings[0].bytes();
    madvise(const_cast<std::byte*>(bytes.data()), bytes.size(), MADV_DONTNEED);
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  }

  bool IsInPageCache(int layer, int expert) const {
    const std::byte* data = model_.layers[layer].ffn.experts[expert].down.data;
    data -= reinterpret_cast<uintptr_t>(data) % HostPools::kPageBytes;
    unsigned char state = 0;
    return mincore(const_cast<std::byte*>(data), 1, &state) == 0 && (state & 1) != 0;
  }

  const ModelFolder folder_;
  const std::filesystem::path path_ = folder_.WriteGguf(ReadReference("qwen3moe-quant"));
  const ModelSpec model_ = OpenModel(path_).value();
  v1::Plan plan_ = DividedPlan(model_, {1});
  const std::unique_ptr<Backend> backend_ = OneCpuThread().value();
  std::vector<std::string> warnings_;
  HostPools pools_{*backend_, 0, [this](const std::string& text) { warnings_.push_back(text); }};
};

TEST_F(ExpertHomesTest, AColdPoolThatCannotBeBoundStaysInTheFile) {
  AddTiers(model_, {.hot = 0.3, .cold = 0.7}, plan_);
  plan_.mutable_ranks(0)->set_numa_node(-1);
  plan_.mutable_ranks(0)->set_cold_node(999);
  ASSERT_OK_AND_ASSIGN(const HostExpertStore store, Load());
  const auto count = [&](Tier tier) {
    return std::ranges::count(store.ranking(), tier, [&](int id) { return store.TierOf(id); });
  };
  EXPECT_EQ(count(Tier::kCold), 0);
  EXPECT_GT(count(Tier::kFile), store.ids() / 2);
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("mbind")));
}

TEST_F(ExpertHomesTest, APromptHasTheNextLayerReadFromTheFileAndOneTokenDoesNot) {
  using std::chrono_literals::operator""ms;
  AddTiers(model_, {.hot = 0}, plan_);
  ASSERT_OK_AND_ASSIGN(const HostExpertStore store, Load());
  DropPageCache();
  const int last = model_.experts - 1;
  if (IsInPageCache(1, last)) GTEST_SKIP() << "this file system keeps its files in RAM";

  store.ReadAheadAfter(store.layers()[3], model_.experts_per_row);
  store.ReadAheadAfter(store.layers()[0], 100 * model_.experts_per_row);
  for (int tries = 0; tries < 1000 && !IsInPageCache(1, last); ++tries) {
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_TRUE(IsInPageCache(1, last));
  EXPECT_FALSE(IsInPageCache(4, last));
}

}  // namespace
}  // namespace yoke::testing
