// The prefix cache's disk tier, with real files and fake ranks.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPageFileBytes = 4096;  // As the budget counts them.
constexpr int64_t kCheckpointFileBytes = 8192;

SchedulerLimits WithState() {
  SchedulerLimits limits = kLimits;
  limits.has_state = true;
  limits.checkpoints = 8;
  return limits;
}

class DiskTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = ::testing::TempDir() + "yoke-disk-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
  }

  void TearDown() override {
    Crash();
    fs::remove_all(folder_);
  }

  void Crash() {
    rig_.reset();
    disk_.reset();
  }

  // Like a new process.
  void Restart(const SchedulerLimits& limits, int64_t budget_bytes = kMib) {
    Crash();
    const auto warn = [](const std::string& warning) { ADD_FAILURE() << warning; };
    disk_ = DiskCache::Start(NodeFolder::Open(folder_, budget_bytes, warn).value(), {},
                             FakeRanks::kBuffers)
                .value();
    rig_ = std::make_unique<Rig>(limits, disk_.get());
  }

  DiskUse Use() const { return rig_->scheduler.status().disk.value_or(DiskUse()); }

  // Also waits for the disk, and then checks every reply.
  void Drain() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    for (;; std::this_thread::yield()) {
      ASSERT_LT(std::chrono::steady_clock::now(), deadline);
      if (rig_->Turn()) continue;
      const SchedulerStatus status = rig_->scheduler.status();
      if (status.running + status.queued + Use().pending_nodes == 0) return rig_->Drain();
    }
  }

  // Returns the cached tokens.
  int Ask(const TokenRequest& request) {
    const RequestId id = rig_->Add(request);
    Drain();
    return rig_->replies[id].cached_tokens;
  }

  int Ask(std::vector<int32_t> prompt) {
    return Ask({.prompt = std::move(prompt), .max_tokens = 1});
  }

  // From the first page to the last, if there is one conversation.
  std::vector<fs::path> Pages() const {
    std::map<ContentHash, NodeName> by_parent;
    for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
      const std::optional<NodeName> name = NodeName::Parse(file.path().filename().string());
      if (name && !name->is_checkpoint()) by_parent[name->parent] = *name;
    }
    std::vector<fs::path> pages;
    for (ContentHash parent = ContentHash().Then(ContentHash::Of(""));
         by_parent.contains(parent);) {
      pages.push_back(folder_ / by_parent[parent].FileName());
      parent = by_parent[parent].hash;
    }
    return pages;
  }

  static void Damage(const fs::path& file) {
    std::fstream(file, std::ios::in | std::ios::out).seekp(kNodeHeaderBytes + 3).put('x');
  }

  fs::path folder_;
  std::unique_ptr<DiskCache> disk_;
  std::unique_ptr<Rig> rig_;
};

TEST_F(DiskTest, AConversationResumesAtItsLastFullPageOrCheckpoint) {
  for (const bool has_state : {false, true}) {
    const SchedulerLimits limits = has_state ? WithState() : kLimits;
    Restart(limits);
    EXPECT_EQ(Ask(Request(200 + has_state, 70)), 0);
    const std::vector<int32_t> history = rig_->History(0);
    Restart(limits);
    EXPECT_EQ(Ask(history), has_state ? 270 : 256);
    EXPECT_EQ(rig_->scheduler.status().prompt_tokens, has_state ? 1 : 14);
    EXPECT_EQ(Use().restored_tokens, rig_->scheduler.status().cached_tokens);
    // It is in memory again.
    const int64_t read_bytes = Use().read_bytes;
    EXPECT_EQ(Ask(history), std::ssize(history) - 1);
    EXPECT_EQ(Use().read_bytes, read_bytes);
  }
}

TEST_F(DiskTest, ACheckpointBetweenTwoPagesHasNoPage) {
  Restart(WithState());
  Ask(Request(129, 1));
  Restart(WithState());
  EXPECT_EQ(Ask(Request(129, 9)), 128);
}

TEST_F(DiskTest, SamplesReadTheirPromptOnce) {
  Restart(WithState());
  Ask(Request(200, 1));
  Restart(WithState());
  for (int seed = 0; seed < 4; ++seed) rig_->Add(Request(200, 5, seed));
  Drain();
  EXPECT_EQ(Use().restored_tokens, 199);
  EXPECT_EQ(rig_->scheduler.status().prompt_tokens, 4);
}

TEST_F(DiskTest, ADamagedPageCostsWhatFollowsItAndIsWrittenAnew) {
  for (const bool has_state : {false, true}) {
    const SchedulerLimits limits = has_state ? WithState() : kLimits;
    fs::remove_all(folder_);
    Restart(limits);
    const std::vector<int32_t> prompt = Request(400, 1).prompt;
    Ask({prompt.begin(), prompt.begin() + 150});
    Ask(prompt);
    Restart(limits);
    Damage(Pages().at(3));
    EXPECT_EQ(Ask(prompt), has_state ? 150 : 192);
    EXPECT_EQ(Use().failed_reads, 1);
    Restart(limits);
    EXPECT_EQ(Ask(prompt), has_state ? 399 : 384);
  }
}

TEST_F(DiskTest, TheLeastRecentlyUsedConversationLosesItsEndFirst) {
  const auto cached_after_restart = [&](int length) {
    Restart(kLimits, 10 * kPageFileBytes);
    return Ask(Request(length, 1));
  };
  EXPECT_EQ(cached_after_restart(260), 0);
  EXPECT_EQ(cached_after_restart(261), 0);
  EXPECT_EQ(cached_after_restart(260), 256);
  EXPECT_EQ(cached_after_restart(262), 0);
  EXPECT_EQ(Use().stored_bytes, 10 * kPageFileBytes);
  EXPECT_EQ(cached_after_restart(260), 256);
  EXPECT_EQ(cached_after_restart(261), 128);
}

TEST_F(DiskTest, AConversationBeyondTheBudgetKeepsItsStart) {
  Restart(kLimits, 5 * kPageFileBytes);
  Ask(Request(500, 1));
  EXPECT_EQ(Pages().size(), 5);
  Restart(kLimits, 3 * kPageFileBytes);
  EXPECT_EQ(Pages().size(), 3);
  EXPECT_EQ(Ask(Request(500, 1)), 192);
}

TEST_F(DiskTest, ABusyConversationsOldCheckpointsGoBeforeAnIdleConversation) {
  Restart(WithState(), 16 * kCheckpointFileBytes);
  Ask(Request(100, 1));
  const std::vector<int32_t> busy = Request(500, 1).prompt;
  for (int length = 20; length < 500; length += 20) Ask({busy.begin(), busy.begin() + length});
  Restart(WithState());
  EXPECT_EQ(Ask(Request(100, 1)), 99);
  EXPECT_EQ(Ask(busy), 480);
}

TEST_F(DiskTest, AFolderThatIsDeletedFillsAgain) {
  Restart(kLimits);
  Ask(Request(300, 1));
  fs::remove_all(folder_);
  for (int tries = 0; !fs::exists(folder_) || Pages().size() < 4; ++tries) {
    ASSERT_LT(tries, 100'000);
    Ask(Request(300, 1));
  }
  Restart(kLimits);
  EXPECT_EQ(Ask(Request(300, 1)), 256);
}

TEST_F(DiskTest, AFlushWritesWhatOpenRequestsHaveComputed) {
  Restart(WithState());
  rig_->Add(Request(300, 100));
  while (rig_->replies[0].tokens.empty()) rig_->Turn();
  rig_->scheduler.Flush(absl::UnavailableError("stopping"));
  rig_->stopped_early[0] = Ending::kFailed;
  Drain();
  Restart(WithState());
  EXPECT_EQ(Ask(Request(300, 1)), 299);
}

// Under pressure on memory and on the budget, with drafts, pipeline stages and every kind of fault.
TEST_F(DiskTest, NoHistoryChangesAToken) {
  std::mt19937 random(1);
  const auto below = [&](size_t count) { return static_cast<int>(random() % count); };
  int64_t restored_tokens = 0;
  for (int round = 0; round < 24; ++round) {
    SchedulerLimits limits = round < 12 ? kLimits : WithState();
    if (round == 12) fs::remove_all(folder_);
    limits.kv_pages = 10 + below(10);
    limits.ram_pages = below(8);
    limits.stages = 1 + below(2);
    limits.drafts = {3 * below(2), true, round % 2 == 0, kMaxDraftSequences};
    Restart(limits, (30 + below(100)) * kPageFileBytes);
    for (int event = 0; event < 30; ++event) {
      TokenRequest request = Request(400 + below(5), 1 + below(40), kEchoes + below(3));
      request.prompt.resize(1 + below(400));
      const RequestId id = rig_->Add(request);
      for (int turns = below(60); turns > 0; --turns) {
        if (!rig_->Turn()) std::this_thread::yield();
      }
      const int fault = below(12);
      if (fault == 0 && !rig_->replies[id].ending) rig_->Cancel(id);
      if (const std::vector<fs::path> pages = Pages(); fault == 1 && !pages.empty()) {
        Damage(pages[below(pages.size())]);
      }
      if (fault == 2) {
        rig_->scheduler.StartOver(absl::UnavailableError("a rank died"), /*from_outside=*/true);
        rig_->reports.clear();
        rig_->ranks = FakeRanks(limits, disk_->buffers());
      }
      ASSERT_LE(Use().stored_bytes, Use().budget_bytes);
      if (fault >= 2 && fault < 6) Drain();
    }
    Drain();
    restored_tokens += Use().restored_tokens;
  }
  EXPECT_GT(restored_tokens, 10'000);
}

}  // namespace
}  // namespace yoke::testing
