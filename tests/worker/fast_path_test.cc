// Shared memory between CPU ranks stands in both for NCCL and for the direct links.
#include "worker/collectives/fast_path.h"

#include <sys/mman.h>

#include <array>
#include <thread>

#include "common/base/file_descriptor.h"
#include "common/program/exchange_limits.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/ranks.h"
#include "worker/collectives/shared_memory.h"

namespace yoke::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Kind = Exchange::Kind;
using Deadlines = std::array<std::chrono::milliseconds, 2>;  // Of each rank.
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""min;

enum class Flaw : uint8_t { kNone, kSlow, kSlowForMuch, kCorrupts, kLoses, kClosed };

// Of the flaws, only slowness is on both ranks.
class FlawedLink final : public Collectives {
 public:
  FlawedLink(std::unique_ptr<Collectives> inner, Flaw flaw, int rank, int& runs)
      : inner_(std::move(inner)), flaw_(flaw), rank_(rank), runs_(runs) {}

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    constexpr std::chrono::milliseconds kDelay{50};
    ++runs_;
    if (flaw_ == Flaw::kSlow && bytes >= kRowBytes) std::this_thread::sleep_for(kDelay);
    if (flaw_ == Flaw::kSlowForMuch && bytes == kMostDirectBytes) {
      std::this_thread::sleep_for(4 * kDelay);
    }
    if (flaw_ == Flaw::kLoses && rank_ == 1) return;
    inner_->Run(exchange, data, bytes);
    if (flaw_ == Flaw::kCorrupts && rank_ == 1 && runs_ > 6) static_cast<float*>(data)[7] += 1;
  }
  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    inner_->GatherColumns(to, rows, matrix, columns);
  }
  absl::Status status() override { return inner_->status(); }
  void Abort() override { inner_->Abort(); }

 private:
  std::unique_ptr<Collectives> inner_;
  Flaw flaw_;
  int rank_;
  int& runs_;
};

struct Outcome {
  FastPathReport report;
  // The link that then ran each of these: 0 is the usual one, and 1 the first candidate.
  int small_sum = -1, large_sum = -1, small_send = -1;
};

// Returns what rank 1 saw, once it has checked that rank 0 chose alike.
Outcome Choose(Flaw usual, const std::vector<Flaw>& flaws, bool shares_device = false,
               const Deadlines& deadlines = {1min, 1min}) {
  std::vector<FileDescriptor> files(flaws.size());
  for (FileDescriptor& file : files) file = FileDescriptor(memfd_create("link", MFD_CLOEXEC));
  std::array<Outcome, 2> outcomes;
  OnEachRank(2, [&](int rank, std::unique_ptr<Collectives> links) {
    std::vector<int> runs(flaws.size() + 1);
    links = std::make_unique<FlawedLink>(std::move(links), usual, rank, runs[0]);
    std::vector<LinkCandidate> candidates;
    for (size_t i = 0; i < flaws.size(); ++i) {
      candidates.push_back({"by way " + std::to_string(i + 1),
                            std::make_unique<FlawedLink>(
                                MakeSharedMemoryCollectives(files[i].get(), rank, 2).value(),
                                flaws[i], rank, runs[i + 1])});
      if (flaws[i] == Flaw::kClosed && rank == 1) {
        candidates.back().link = absl::UnavailableError("no access");
      }
    }
    const std::unique_ptr<Backend> cpu = OneCpuThread().value();
    Outcome& outcome = outcomes[rank];
    ASSERT_OK_AND_ASSIGN(
        outcome.report,
        AddFastPath(links, std::move(candidates), {*cpu, rank, 2, shares_device, deadlines[rank]}));
    const auto link_of = [&](const Exchange& exchange, int64_t bytes) {
      std::vector<float> values(bytes / sizeof(float), static_cast<float>(rank + 1));
      std::ranges::fill(runs, 0);
      links->Run(exchange, values.data(), bytes);
      EXPECT_EQ(values.back(), exchange.sums() ? 3 : 1);
      return static_cast<int>(std::ranges::find(runs, 1) - runs.begin());
    };
    outcome.small_sum = link_of({Kind::kAllReduce}, kRowBytes);
    outcome.large_sum = link_of({Kind::kAllReduce}, kMostDirectBytes);
    outcome.small_send = link_of({Kind::kSend, 0, 1}, kRowBytes);
    EXPECT_OK(links->status());
  });
  EXPECT_EQ(outcomes[0].small_sum, outcomes[1].small_sum);
  EXPECT_EQ(outcomes[0].large_sum, outcomes[1].large_sum);
  EXPECT_EQ(outcomes[0].report.direct_seconds, outcomes[1].report.direct_seconds);
  return outcomes[1];
}

TEST(FastPathTest, TakesAFasterLinkForAllButSends) {
  const Outcome outcome = Choose(Flaw::kSlow, {Flaw::kClosed, Flaw::kNone});
  EXPECT_EQ(outcome.small_sum, 2);
  EXPECT_EQ(outcome.large_sum, 2);
  EXPECT_EQ(outcome.small_send, 0);
  EXPECT_LT(outcome.report.direct_seconds, outcome.report.usual_seconds);
  EXPECT_THAT(outcome.report.warnings, IsEmpty());
}

TEST(FastPathTest, TakesItOnlyForTheSizesAtWhichItIsFaster) {
  const Outcome outcome = Choose(Flaw::kSlow, {Flaw::kSlowForMuch});
  EXPECT_EQ(outcome.small_sum, 1);
  EXPECT_EQ(outcome.large_sum, 0);
}

TEST(FastPathTest, RanksOnOneDeviceTakeTheFirstThatWorks) {
  const Outcome outcome = Choose(Flaw::kNone, {Flaw::kCorrupts, Flaw::kSlow, Flaw::kNone}, true);
  EXPECT_EQ(outcome.small_sum, 2);
  EXPECT_EQ(outcome.large_sum, 2);
}

TEST(FastPathTest, SaysWhyItTakesNone) {
  const Outcome outcome = Choose(Flaw::kNone, {Flaw::kClosed, Flaw::kSlow});
  EXPECT_EQ(outcome.small_sum, 0);
  EXPECT_EQ(outcome.report.direct_seconds, 0);
  EXPECT_THAT(outcome.report.warnings,
              ElementsAre(HasSubstr("decoding uses NCCL and not the direct all-reduce; by way 1 it "
                                    "cannot be opened: no access; by way 2 it takes")));
}

TEST(FastPathTest, CatchesALinkThatGoesWrongOnOneRank) {
  const Outcome outcome = Choose(Flaw::kSlow, {Flaw::kCorrupts, Flaw::kNone});
  EXPECT_EQ(outcome.small_sum, 2);
  EXPECT_THAT(outcome.report.warnings,
              ElementsAre(HasSubstr("by way 1 is not used: the link between the ranks corrupts")));
}

TEST(FastPathTest, AbortsALinkThatLeavesARankWaiting) {
  for (const Deadlines& deadlines : {Deadlines{100ms, 1min}, Deadlines{1min, 100ms}}) {
    const Outcome outcome = Choose(Flaw::kNone, {Flaw::kLoses}, false, deadlines);
    EXPECT_EQ(outcome.small_sum, 0);
    EXPECT_THAT(outcome.report.warnings,
                ElementsAre(HasSubstr("did not end within"), HasSubstr("decoding uses NCCL")));
  }
}

}  // namespace
}  // namespace yoke::testing
