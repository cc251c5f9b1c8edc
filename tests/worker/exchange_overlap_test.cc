#include "common/base/arithmetic.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/scores.h"

namespace yoke::testing {
namespace {

class ExchangeOverlapTest : public ::testing::TestWithParam<const char*> {};

// CPU ranks give the same bits however a prompt is cut into steps.
TEST_P(ExchangeOverlapTest, HalvesGiveWhatSmallStepsGive) {
  const ModelSpec model = OpenModel(ReferencePath(GetParam())).value();
  v1::Plan plan = DividedPlan(model, {1, 1});
  plan.set_parallel(4);
  plan.set_context(640);
  plan.set_step_rows(1024);
  plan.set_kv_pages(plan.parallel() * DivideUp(plan.context(), kPageTokens));
  ASSERT_TRUE(FlowOf(plan).OverlapsExchanges(plan.step_rows()));
  std::vector<int> prompt(plan.context() - 1);
  for (int i = 0; int& token : prompt) token = ++i * 37 % 499;

  // The cut belongs at row 512. There it would leave slot 2 one row, and then follow a checkpoint.
  const auto run = [&](bool is_one_step) {
    Script script(plan);
    const auto next = [&]() -> Script& { return is_one_step ? script : script.Step(); };
    script.Step().Admit(0, prompt).Admit(1, prompt).Admit(2, prompt).Chunk(0, 5, 1);
    script.Step().Chunk(0, 1, 1).Chunk(1, 510, 3);
    next().Chunk(2, 513, 3);
    if (model.has_state) script.CheckpointAfter(2, 0).CheckpointAfter(100, 1);
    script.Step().Chunk(0, 1, 1).Chunk(1, 1, 1).Chunk(2, 1, 1);
    for (int checkpoint = 0; model.has_state && checkpoint < 2; ++checkpoint) {
      script.Step()
          .Admit(3, prompt)
          .Resume(checkpoint, checkpoint == 0 ? 2 : 100, 2)
          .Chunk(3, 3, 3);
    }
    return RunScript(model, plan, script);
  };
  plan.set_parked_states(2);
  ASSERT_OK_AND_ASSIGN(const auto apart, run(false));
  ASSERT_OK_AND_ASSIGN(const auto together, run(true));
  for (int slot = 0; slot < plan.parallel(); ++slot) ExpectBitEqual(together[slot], apart[slot]);
}

INSTANTIATE_TEST_SUITE_P(Models, ExchangeOverlapTest,
                         ::testing::Values("qwen3moe", "qwen4exp", "deepseek4", "deepseek41",
                                           "gpt-oss"));

}  // namespace
}  // namespace yoke::testing
