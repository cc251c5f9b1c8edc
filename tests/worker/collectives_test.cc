#include <algorithm>
#include <cmath>
#include <thread>

#include "tests/support/status_matchers.h"
#include "tests/worker/ranks.h"

namespace yoke::testing {
namespace {

using Kind = Exchange::Kind;

// Several pieces and a remainder.
constexpr int kLong = 200'003;

// Of such unlike sizes that the order of a sum shows in its bits.
float ValueOf(int rank, int index) {
  return std::ldexp(std::sin(static_cast<float>(index + rank)), (index + 7 * rank) % 20);
}

std::vector<float> ValuesOf(int rank, int count) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = ValueOf(rank, i);
  return values;
}

void RunOn(Collectives& collectives, const Exchange& exchange, std::vector<float>& values) {
  collectives.Run(exchange, values.data(), std::ssize(values) * int64_t{sizeof(float)});
}

class SharedMemoryTest : public ::testing::TestWithParam<int> {
 protected:
  const int ranks_ = GetParam();
};

TEST_P(SharedMemoryTest, SumsInRankOrder) {
  std::vector<float> expected(kLong);
  for (int rank = 0; rank < ranks_; ++rank) {
    for (int i = 0; i < kLong; ++i) expected[i] += ValueOf(rank, i);
  }
  OnEachRank(ranks_, [&](int rank, std::unique_ptr<Collectives> collectives) {
    for (int turn = 0; turn < 300; ++turn) {
      std::vector<float> values = ValuesOf(rank, turn == 150 ? kLong : turn);
      const Exchange sum{.kind = turn % 3 == 0 ? Kind::kAllReduce : Kind::kReduce,
                         .to = turn % ranks_};
      RunOn(*collectives, sum, values);
      if (sum.kind == Kind::kReduce && rank != sum.to) continue;
      ASSERT_TRUE(std::equal(values.begin(), values.end(), expected.begin())) << turn;
    }
    EXPECT_OK(collectives->status());
  });
}

TEST_P(SharedMemoryTest, GathersUnevenColumnsAndBroadcastsThem) {
  constexpr int kRows = 2;
  std::vector<Interval> columns(ranks_);
  columns.front() = {0, 5};
  columns.back() = {5, kLong};
  OnEachRank(ranks_, [&](int rank, std::unique_ptr<Collectives> collectives) {
    std::vector<float> values = ValuesOf(rank, kRows * kLong);
    collectives->GatherColumns(1, kRows, {values.data(), kLong}, columns);
    RunOn(*collectives, {Kind::kBroadcast, 1}, values);
    for (int i = 0; i < kRows * kLong; ++i)
      ASSERT_EQ(values[i], ValueOf(i % kLong < 5 ? 0 : ranks_ - 1, i)) << i;
  });
}

TEST_P(SharedMemoryTest, SendsBetweenAnyTwoRanks) {
  OnEachRank(ranks_, [&](int rank, std::unique_ptr<Collectives> collectives) {
    for (int from = 0; from < ranks_; ++from) {
      for (int to = 0; to < ranks_; ++to) {
        const Exchange send{Kind::kSend, from, to};
        if (from == to || !send.involves(rank)) continue;
        std::vector<float> values = ValuesOf(rank, to == 1 ? kLong : 3);
        RunOn(*collectives, send, values);
        EXPECT_EQ(values, ValuesOf(from, static_cast<int>(values.size())));
      }
    }
    EXPECT_OK(CheckCollectives(*collectives, *OneCpuThread().value(), rank, ranks_));
  });
}

TEST_P(SharedMemoryTest, AnAbortWakesTheRanksThatWait) {
  OnEachRank(ranks_, [&](int rank, std::unique_ptr<Collectives> collectives) {
    if (rank == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      collectives->Abort();
    }
    std::vector<float> values(1);
    RunOn(*collectives, rank == 1 ? Exchange{Kind::kSend, 0, 1} : Exchange{Kind::kAllReduce},
          values);
    EXPECT_TRUE(absl::IsAborted(collectives->status()));
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, SharedMemoryTest, ::testing::Values(2, 3, 8));

// Moves nothing, and reports no failure.
class SilentLink final : public Collectives {
 public:
  void Run(const Exchange&, void*, int64_t) override {}
  void GatherColumns(int, int, Rows, std::span<const Interval>) override {}
  absl::Status status() override { return absl::OkStatus(); }
  void Abort() override {}
};

TEST(CheckCollectivesTest, CatchesALinkThatGivesWrongNumbers) {
  SilentLink link;
  EXPECT_THAT(CheckCollectives(link, *OneCpuThread().value(), 0, 2),
              FailsWith("a test all-reduce gave rank 0 1 instead of 3"));
}

}  // namespace
}  // namespace yoke::testing
