// Whether a plan takes the model's draft head.
#include <set>
#include <string>

#include "common/base/arithmetic.h"
#include "coordinator/plan/planner.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using testing::WithGpus;

// The head is in float32, so that it takes 2.3 GiB.
ModelSpec WithHead() {
  return testing::WithDraftHead(testing::Large(), {.layers = 1, .type = WeightType::kF32});
}

TEST(DraftingPlanTest, TakesTheHeadWhereThereIsRoomUnlessDraftingIsOff) {
  const ModelSpec model = WithHead();
  const v1::Topology topology = WithGpus({40000});
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, model, {}));
  EXPECT_EQ(plan.draft_head(), "built-in");
  for (const PlanOptions& options : {PlanOptions{.exact = true}, {.speculate = "off"}}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan without, MakePlan(topology, model, options));
    EXPECT_EQ(without.draft_head(), "");
  }
}

TEST(DraftingPlanTest, AHeadAloneNeedsNoCheckpoints) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({40000}), WithHead(), {}));
  EXPECT_EQ(plan.draft_head(), "built-in");
  EXPECT_FALSE(plan.has_state());
  EXPECT_EQ(plan.parked_states(), 0);
}

TEST(DraftingPlanTest, OnlyOnTakesAHeadThatCrowdsOutTheExperts) {
  const ModelSpec model = WithHead();
  const v1::Topology topology = WithGpus({8000});
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, model, {.context = 9000}));
  EXPECT_EQ(plan.draft_head(), "");
  EXPECT_THAT(plan.notes(), Contains(AllOf(HasSubstr("the draft head is not used"),
                                           HasSubstr("--speculate on uses it"))));
  ASSERT_OK_AND_ASSIGN(const v1::Plan forced,
                       MakePlan(topology, model, {.context = 9000, .speculate = "on"}));
  EXPECT_EQ(forced.draft_head(), "built-in");
  EXPECT_LT(forced.ranks(0).tiers().cache().bytes(),
            plan.ranks(0).tiers().cache().bytes() - 2048 * kMib);
}

TEST(DraftingPlanTest, GoesOnWithoutAHeadThatDoesNotFit) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(WithGpus({3500}), WithHead(),
                                                     {.context = 2048, .speculate = "on"}));
  EXPECT_EQ(plan.draft_head(), "");
  EXPECT_THAT(plan.notes(), Contains(HasSubstr("the draft head is not used, since with it")));
}

TEST(DraftingPlanTest, AColdNodeHasNoSayInTheHead) {
  const ModelSpec model = WithHead();
  std::set<std::string> heads;
  for (int64_t vram_mib = 6000; vram_mib <= 24000; vram_mib += 3000) {
    for (const int64_t own_mib : {3000, 8000, 14000}) {
      v1::Topology topology = testing::Machine({8, 8});
      topology.mutable_nodes(0)->set_free_bytes(own_mib * kMib);
      testing::AddGpu(topology, vram_mib);
      ASSERT_OK_AND_ASSIGN(const v1::Plan off, MakePlan(topology, model, {.context = 9000}));
      ASSERT_OK_AND_ASSIGN(const v1::Plan on,
                           MakePlan(topology, model, {.context = 9000, .cold_node = 2}));
      EXPECT_EQ(on.draft_head(), off.draft_head()) << vram_mib << " and " << own_mib << " MiB";
      heads.insert(off.draft_head());
    }
  }
  EXPECT_EQ(heads.size(), 2);
}

}  // namespace
}  // namespace yoke
