// Draft heads against the values in tests/data/drafts.
#include "common/model/draft_head.h"

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_replace.h"
#include "common/model/flow.h"
#include "coordinator/plan/splits.h"
#include "tests/common/models/test_plan.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/cuda_card.h"
#include "tests/worker/scores.h"
#include "tests/worker/tiered_plan.h"

namespace yoke::testing {
namespace {

constexpr int kDepth = 3;

struct Ranks {
  const char* name;
  int count = 1;
  const char* split = "tensor";
  bool cuda = false;
  std::optional<Tiering> tiering;
};

constexpr Tiering kBorrowed = {.slots = 8, .path = v1::PROMPT_PATH_BORROWED};

const Ranks kRanks[] = {
    {"Cpu1"},
    {"Cpu2Tensor", 2},
    {"Cpu2Layer", 2, "layer"},
    {"Cpu2Expert", 2, "expert"},
    {.name = "Cpu1Borrowed", .tiering = kBorrowed},
#ifdef YOKE_CUDA
    {.name = "Cuda", .cuda = true},
    {.name = "CudaBorrowed", .cuda = true, .tiering = kBorrowed},
#endif
};

nlohmann::json ReadJson(const std::string& path) {
  return nlohmann::json::parse(std::ifstream("tests/data/" + path + ".json"));
}

class DraftHeadTest : public ::testing::TestWithParam<std::tuple<std::string, Ranks>> {
 protected:
  void SetUp() override {
    std::vector<std::string> paths;
    if (std::filesystem::exists(DraftHeadPath(name_))) {
      paths.push_back(folder_.Write("mtp-a.gguf",
                                    GgufBytes(WithFloatWeights(ReadModel(DraftHeadPath(name_))))));
    }
    model_ = OpenModel(folder_.WriteGguf(WithFloatWeights(ReadReference(name_)))).value();
    ASSERT_THAT(FindDraftHead(model_, paths), ::testing::IsEmpty());
    const Ranks& ranks = std::get<1>(GetParam());
    plan_ = DividedPlan(model_, std::vector(ranks.count, 1));
    ASSERT_OK(SplitModel(model_, ranks.split, std::vector(ranks.count, 1.0), plan_));
    plan_.set_draft_head(DraftHeadName(model_));
    if (ranks.cuda) {
      SKIP_WITHOUT_CARD();
      make_backend_ = OneCudaCard;
      plan_.mutable_ranks(0)->set_gpu(0);
    }
    if (ranks.tiering) AddTiers(model_, *ranks.tiering, plan_);
  }

  void ExpectDrafts(const Outputs& outputs, const std::vector<nlohmann::json>& cases,
                    const char* key = "top") const {
    ASSERT_EQ(outputs.size(), kDepth * cases.size());
    std::vector<double> errors;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::vector<std::pair<int, double>> top = cases[i / kDepth][key][i % kDepth];
      for (const auto& [token, logprob] : top) {
        errors.push_back(std::abs(LogprobOf(outputs[i], token) - logprob));
      }
    }
    ExpectSmall(errors, false);
  }

  const std::string name_ = std::get<0>(GetParam());
  const std::vector<int> tokens_ = ReadJson("reference/" + name_)["tokens"];
  const std::vector<nlohmann::json> cases_ = ReadJson("drafts/" + name_);
  const ModelFolder folder_;
  ModelSpec model_;
  v1::Plan plan_;
  MakeBackend make_backend_ = OneCpuThread;
};

// Each draft also shows that those before it have left no trace.
TEST_P(DraftHeadTest, MatchesAfterDecodeRowsVerifyBatchesAndLongChunks) {
  Script script(plan_);
  std::vector<nlohmann::json> cases[3];
  for (int slot = 0; slot < 3; ++slot) {
    script.Step().Admit(slot, tokens_);
    int position = 0;
    for (size_t i = 0; i < cases_.size(); i += slot == 2 ? 13 : 1) {
      const int end = cases[slot].emplace_back(cases_[i])["position"];
      for (const int rows = slot == 0 ? 1 : end - position; position < end; position += rows) {
        script.Step().Chunk(slot, rows, 0);
      }
      script.Step().Draft(slot, tokens_[end], kDepth);
    }
  }
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
  for (int slot = 0; slot < 3; ++slot) {
    SCOPED_TRACE(slot);
    ExpectDrafts(slots[slot], cases[slot]);
  }
}

// The second draft shows that the first has left no trace in any slot.
TEST_P(DraftHeadTest, MatchesForSeveralSequencesInOneBatch) {
  Script script(plan_);
  const auto case_of = [&](int slot) { return cases_[(slot + 1) * (cases_.size() - 1) / 3]; };
  for (int slot = 0; slot < 3; ++slot) {
    script.Step().Admit(slot, tokens_).Chunk(slot, case_of(slot)["position"], 0);
  }
  for (const auto& order : {std::array{0, 1, 2}, {2, 0, 1}}) {
    script.Step();
    for (const int slot : order) script.Draft(slot, tokens_[case_of(slot)["position"]], kDepth);
  }
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
  for (int slot = 0; slot < 3; ++slot) ExpectDrafts(slots[slot], {case_of(slot), case_of(slot)});
}

class StatefulDraftHeadTest : public DraftHeadTest {};

TEST_P(StatefulDraftHeadTest, GoesOnFromACheckpoint) {
  const nlohmann::json& middle = cases_[cases_.size() / 2];
  const int position = middle["position"];
  Script script(plan_);
  script.Step().Admit(0, tokens_).Chunk(0, position - 2, 0);
  script.Step()
      .Chunk(0, kMaxVerifyRows, 0)
      .CheckpointAfter(1, 1)
      .CheckpointAfter(2, 0)
      .CheckpointAfter(3, 2);
  script.Step().Admit(1, tokens_).Resume(0, position, 0).Draft(1, tokens_[position], kDepth);
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
  ExpectDrafts(slots[1], {middle});
}

// Of a model without recurrent state, for which the scheduler saves and restores none.
class StatelessDraftHeadTest : public DraftHeadTest {};

// Every stage has a full verify batch in flight, and only the first row counts.
TEST_P(StatelessDraftHeadTest, GoesOnAfterRejectedRows) {
  Script script(plan_);
  script.Step().Admit(0, tokens_);
  int position = 0;
  for (const nlohmann::json& each : cases_) {
    const int end = each["position"];
    if (position < end - 1) script.Step().Chunk(0, end - 1 - position, 0);
    for (int stage = 0; stage < FlowOf(plan_).stages; ++stage) {
      script.Step().Chunk(0, kMaxVerifyRows, 0);
    }
    script.Step().Rewind(0, end).Draft(0, tokens_[end], kDepth);
    position = end;
  }
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
  ExpectDrafts(slots[0], cases_);
}

// Each sequence in slot 1 also shows that the one before it has left no trace.
TEST_P(StatelessDraftHeadTest, GoesOnFromCachedPagesAtAnyPosition) {
  Script script(plan_);
  script.Step().Admit(0, tokens_).Chunk(0, static_cast<int>(tokens_.size()), 0);
  for (const nlohmann::json& each : cases_) {
    const int end = each["position"];
    script.Step().Admit(1, tokens_).Resume(end - 1, 0).Chunk(1, 1, 0);
    script.Step().Draft(1, tokens_[end], kDepth);
    script.Step().Chunk(1, kMaxVerifyRows, 0);
  }
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
  ExpectDrafts(slots[1], cases_, "resumed");
}

TEST(RelativesDraftHeadTest, DraftsAsAnEqualQwen35MoeDoes) {
  const std::vector<int> tokens = ReadJson("reference/qwen35moe")["tokens"];
  const auto drafts_of = [&](const TestModel& file) {
    const ModelFolder folder;
    ModelSpec model = OpenModel(folder.WriteGguf(file)).value();
    EXPECT_OK(AddDraftHead(model, kOwnDraftHead));
    v1::Plan plan = DividedPlan(model, {1, 1});
    plan.set_draft_head(kOwnDraftHead);
    Script script(plan);
    script.Step().Admit(0, tokens).Chunk(0, 70, 0).Step().Draft(0, tokens[70], kDepth);
    return RunScript(model, plan, script).value()[0];
  };
  for (const auto& [relative, equal] : {std::pair(Qwen35(), Qwen35MoeOfSharedExperts()),
                                        {Qwen3Next(false), ReadReference("qwen35moe")}}) {
    const Outputs drafts = drafts_of(relative);
    const Outputs expected = drafts_of(equal);
    ASSERT_EQ(drafts.size(), kDepth);
    std::vector<double> errors;
    for (int i = 0; i < kDepth; ++i) {
      const int best = expected[i].top_tokens(0);
      errors.push_back(std::abs(LogprobOf(drafts[i], best) - LogprobOf(expected[i], best)));
    }
    ExpectSmall(errors, false);
  }
}

std::string NameOf(const ::testing::TestParamInfo<DraftHeadTest::ParamType>& test) {
  return absl::StrReplaceAll(std::get<0>(test.param), {{"-", "_"}}) + "_" +
         std::get<1>(test.param).name;
}

INSTANTIATE_TEST_SUITE_P(Models, DraftHeadTest,
                         ::testing::Combine(::testing::Values("qwen35moe", "qwen4exp", "deepseek4",
                                                              "glm4moe", "glm5-next"),
                                            ::testing::ValuesIn(kRanks)),
                         NameOf);
INSTANTIATE_TEST_SUITE_P(Models, StatefulDraftHeadTest,
                         ::testing::Combine(::testing::Values("qwen35moe", "qwen4exp", "deepseek4",
                                                              "glm5-next"),
                                            ::testing::ValuesIn(kRanks)),
                         NameOf);
INSTANTIATE_TEST_SUITE_P(Models, StatelessDraftHeadTest,
                         ::testing::Combine(::testing::Values("glm4moe"),
                                            ::testing::ValuesIn(kRanks)),
                         NameOf);

}  // namespace
}  // namespace yoke::testing
