// Experts that lie outside the hot pool.
#include "worker/offload/host_expert_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <numeric>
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

void DropPageCacheOf(const MappedFile& mapping) {
  const FileDescriptor file(open(mapping.path().c_str(), O_RDONLY | O_CLOEXEC));
  fsync(file.get());
  mapping.ReleasePages();  // Pages that are mapped would stay.
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
}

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

  void DropPageCache() const { DropPageCacheOf(model_.files->mappings[0]); }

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

// Two ranks divide each expert by columns, so the rows of `down` have gaps in the file.
TEST_F(ExpertHomesTest, ReadsFromTheDiskGiveTheBytesOfTheMapping) {
  plan_ = DividedPlan(model_, {1, 1});
  AddTiers(model_, {}, plan_);
  ASSERT_OK_AND_ASSIGN(const HostExpertStore whole, Load());
  AddTiers(model_, {.hot = 0.5}, plan_);
  DropPageCache();
  ASSERT_OK_AND_ASSIGN(HostExpertStore store, Load());
  ASSERT_TRUE(store.lacks_ram() && !whole.lacks_ram());
  const auto bytes_of = [](const HostExpertStore& from, int id) {
    std::vector<std::byte> slot(from.LayerOf(id).slot_bytes);
    from.CopyAlone(id, slot.data());
    return slot;
  };
  const int victim = store.ranking().front();
  const int last = store.LayerOf(victim).first_id + store.LayerOf(victim).held.end - 1;
  ASSERT_EQ(store.TierOf(last), Tier::kFile);
  store.Replace({&victim, 1}, {&last, 1});
  EXPECT_EQ(store.TierOf(last), Tier::kHot);
  EXPECT_EQ(store.TierOf(victim), Tier::kFile);
  for (const int id : store.ranking())
    EXPECT_TRUE(bytes_of(store, id) == bytes_of(whole, id)) << id;
  EXPECT_OK(store.status());
}

TEST(FileReaderTest, ReadsRowsWithGapsAcrossPiecesUpToTheEndOfTheFile) {
  constexpr int kRows = 700;
  constexpr int kColumns = 100;
  constexpr int64_t kStride = 301;
  constexpr int64_t kStart = 1001;
  std::vector<float> values(kStart + (kRows - 1) * kStride + kColumns);
  std::iota(values.begin(), values.end(), 1.0F);
  const ModelFolder folder;
  const std::filesystem::path path = folder.WriteGguf(ReadReference("llama"));
  std::ofstream(path).write(reinterpret_cast<const char*>(values.data()), 4 * std::ssize(values));
  ASSERT_OK_AND_ASSIGN(const MappedFile file, MappedFile::Open(path));
  ASSERT_OK_AND_ASSIGN(const std::unique_ptr<FileReader> reader, FileReader::Open({&file, 1}));
  const HostMatrix matrix = {.data = file.bytes().data() + 4 * kStart,
                             .row_stride_bytes = 4 * kStride,
                             .type = WeightType::kF32,
                             .rows = kRows,
                             .columns = kColumns};
  ASSERT_GT(FileReader::Pieces(matrix), 2);
  std::vector<float> expected;
  for (int row = 0; row < kRows; ++row) {
    std::copy_n(&values[kStart + row * kStride], kColumns, std::back_inserter(expected));
  }
  for (const bool is_cached : {true, false}) {
    if (!is_cached) DropPageCacheOf(file);
    std::vector<float> rows(expected.size());
    for (int piece = 0; piece < FileReader::Pieces(matrix); ++piece) {
      reader->Read(matrix, piece, reinterpret_cast<std::byte*>(rows.data()));
    }
    EXPECT_TRUE(rows == expected) << is_cached;
  }
  EXPECT_OK(reader->status());
}

class RamTierTest : public ExpertHomesTest {
 protected:
  void SetUp() override {
    AddTiers(model_, {.slots = 1, .path = v1::PROMPT_PATH_CPU, .hot = 0.7}, plan_);
    ASSERT_OK_AND_ASSIGN(runner_,
                         StartRank(model_, plan_, 0, OneCpuThread().value(), nullptr, nullptr));
  }

  // Of a sequence that has only `token`.
  absl::StatusOr<int64_t> BytesFromTheFile(int token) {
    RETURN_IF_ERROR(
        runner_->Submit(script_.Step().Admit(0, {token}).Chunk(0, 1, 1).steps().back()));
    ASSIGN_OR_RETURN(const internal::StepReport report, runner_->NextReport());
    return report.traffic().file_bytes();
  }

  Script script_{plan_};
  std::unique_ptr<StepRunner> runner_;
};

TEST_F(RamTierTest, WhatWasReadFromTheFileIsInRamTheNextTime) {
  int64_t read = 0;
  for (int token = 10; token < 30; ++token) {
    read += BytesFromTheFile(token).value();
    EXPECT_EQ(BytesFromTheFile(token).value(), 0) << token;
  }
  EXPECT_GT(read, 0);
}

TEST_F(RamTierTest, AFileThatCannotBeReadFailsTheStep) {
  std::filesystem::resize_file(path_, 0);
  absl::StatusOr<int64_t> read = 0;
  for (int token = 10; token < 30 && read.ok() && *read == 0; ++token) {
    read = BytesFromTheFile(token);
  }
  EXPECT_THAT(read.status(), FailsWith("cannot read experts from"));
}

}  // namespace
}  // namespace yoke::testing
