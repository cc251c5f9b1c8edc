#include <set>

#include "absl/strings/str_format.h"
#include "coordinator/plan/planner.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using testing::WithGpus;

// A dense model of 14 GB, whose time is nearly all in its bytes.
const ModelSpec& Dense() {
  static const ModelSpec model =
      testing::ModelOf({.layers = 40, .hidden = 5120, .kv_heads = 8, .experts = 0, .width = 32768});
  return model;
}

v1::Rates PairRates(double latency_seconds, double bytes_per_second) {
  v1::Rates rates;
  v1::ExchangeRates& sums = *rates.add_exchanges();
  sums.add_gpus(0);
  sums.add_gpus(1);
  sums.set_latency_seconds(latency_seconds);
  sums.set_bytes_per_second(bytes_per_second);
  return rates;
}

TEST(CostModelTest, DecodingTakesAtLeastTheTimeOfItsBytes) {
  v1::Rates rates;
  rates.add_gpus()->set_vram_bytes_per_second(100e9);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({80000}), Dense(), {}, rates));
  const auto& steps = plan.prediction().decode_steps();
  const double floor =
      static_cast<double>(plan.ranks(0).memory().weight_bytes() - Dense().embedding.bytes()) /
      100e9;
  EXPECT_GT(steps[0].seconds(), floor);
  EXPECT_LT(steps[0].seconds(), 1.05 * floor);
  EXPECT_GT(steps[2].seconds() - steps[0].seconds(), 32000.0 * 40 * 4096 / 100e9);
  for (const v1::Figure& figure : plan.prediction().figures()) {
    EXPECT_EQ(figure.measured(), figure.name() == "VRAM of rank 0") << figure.name();
  }
}

TEST(CostModelTest, TheMeasuredLinkSettlesTheSplit) {
  const auto split = [](const v1::Rates& rates) {
    return MakePlan(WithGpus({24000, 24000}), Dense(), {}, rates)->split();
  };
  EXPECT_EQ(split(PairRates(8e-6, 100e9)), "tensor");
  EXPECT_EQ(split(PairRates(300e-6, 1e9)), "layer");
}

TEST(CostModelTest, TheMeasuredLinkSettlesTheNumberOfRanks) {
  const auto ranks = [](int64_t mib, const v1::Rates& rates) {
    return MakePlan(WithGpus({mib, mib}), Dense(), {.auto_ranks = true}, rates)->ranks_size();
  };
  EXPECT_EQ(ranks(40000, PairRates(8e-6, 100e9)), 2);
  EXPECT_EQ(ranks(40000, PairRates(5e-3, 1e8)), 1);
  EXPECT_EQ(ranks(12000, PairRates(5e-3, 1e8)), 2) << "one card has no room";
}

TEST(CostModelTest, SaysWhenAnotherWorldSizeIsFaster) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                       MakePlan(WithGpus({40000, 40000}), Dense(), {}, PairRates(5e-3, 1e8)));
  EXPECT_EQ(plan.ranks_size(), 2);
  EXPECT_THAT(plan.notes(), Contains(HasSubstr("1 rank is predicted to be faster (--ranks 1)")));
}

TEST(CostModelTest, AdvisesMoreRanksOnlyForAGainOfAFifth) {
  std::set<int> note_counts;
  v1::Topology topology = WithGpus({40000, 40000, 40000});
  for (v1::GpuLink& link : *topology.mutable_links()) link.set_nvlinks(4);
  for (const ModelSpec* model : {&Dense(), &testing::Large()}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan two, MakePlan(topology, *model, {}));
    ASSERT_OK_AND_ASSIGN(const v1::Plan three, MakePlan(topology, *model, {.ranks = 3}));
    const double gain =
        two.prediction().request_seconds() / three.prediction().request_seconds() - 1;
    const std::string advice = absl::StrFormat(
        "3 ranks are predicted to be faster (--ranks 3): a gain of %.0f%%", 100 * gain);
    EXPECT_EQ(two.ranks_size(), 2);
    EXPECT_THAT(two.notes(), Contains(HasSubstr(advice)).Times(gain > 0.2 ? 1 : 0)) << gain;
    note_counts.insert(two.notes_size());
  }
  EXPECT_EQ(note_counts, std::set({0, 1}));
}

TEST(CostModelTest, TimesAnAgentsTurn) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({80000}), Dense(), {}));
  const v1::Prediction& turn = plan.prediction();
  EXPECT_EQ(turn.prompt_tokens(), 1024);
  EXPECT_EQ(turn.reply_tokens(), 512);
  ASSERT_EQ(turn.decode_steps(2).context(), 32768);
  const double reply_seconds = 512 * turn.decode_steps(2).seconds();
  // The reply follows the prompt too, which adds a 32nd to the KV that each step reads.
  EXPECT_GT(turn.request_seconds() - turn.prompt_seconds(), reply_seconds);
  EXPECT_LT(turn.request_seconds() - turn.prompt_seconds(), reply_seconds * 33 / 32);
}

TEST(CostModelTest, FreeKvPagesCacheExperts) {
  const auto step_seconds = [](int context) {
    const PlanOptions options{.context = context, .parallel = 1};
    return MakePlan(WithGpus({12000}), testing::Large(), options)
        ->prediction()
        .decode_steps(0)
        .seconds();
  };
  EXPECT_NEAR(step_seconds(40960), step_seconds(1024), 0.02 * step_seconds(1024));
}

}  // namespace
}  // namespace yoke
