// Whole models against the values in tests/data/reference, whose README gives the tolerances.
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_cat.h"
#include "coordinator/plan/splits.h"
#include "tests/common/models/test_plan.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/scores.h"
#include "tests/worker/tiered_plan.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace yoke::testing {
namespace {

constexpr int kTokens = 200;

struct Expected {
  bool quantised = false;
  std::vector<int> tokens;
  std::vector<std::vector<std::pair<int, double>>> top;
  std::vector<double> next_logprob;
  std::vector<int> prompt, greedy;
  std::vector<double> margins;  // Of each greedy token over the second best.
};

Expected ReadExpected(const std::string& name) {
  const auto json = nlohmann::json::parse(std::ifstream("tests/data/reference/" + name + ".json"));
  return {name.ends_with("quant") || name == "deepseek4" || name == "gpt-oss",
          json["tokens"],
          json["top"],
          json["next_logprob"],
          json["greedy"]["prompt"],
          json["greedy"]["tokens"],
          json["greedy"]["margins"]};
}

void ExpectScores(const Outputs& outputs, const Expected& expected) {
  ASSERT_EQ(outputs.size(), expected.tokens.size());
  std::vector<double> errors;
  for (size_t i = 0; i < outputs.size(); ++i) {
    for (const auto& [token, logprob] : expected.top[i])
      errors.push_back(std::abs(LogprobOf(outputs[i], token) - logprob));
    if (i + 1 == outputs.size()) break;
    ASSERT_EQ(outputs[i].token(), expected.tokens[i + 1]);
    errors.push_back(std::abs(outputs[i].logprob() - expected.next_logprob[i]));
  }
  ExpectSmall(errors, expected.quantised);
}

std::vector<int> TokensOf(const Outputs& outputs) {
  std::vector<int> tokens;
  for (const internal::OutputToken& output : outputs) tokens.push_back(output.token());
  return tokens;
}

// Scores `tokens` in `slot`, taking chunks of the given sizes in turn.
void Score(Script& script, int slot, const std::vector<int>& tokens,
           const std::vector<int>& sizes) {
  script.Step().Admit(slot, tokens);
  for (int left = static_cast<int>(tokens.size()), turn = 0; left > 0; ++turn) {
    const int rows = std::min(left, sizes[turn % sizes.size()]);
    script.Step().Chunk(slot, rows, rows);
    left -= rows;
  }
}

struct Ranks {
  const char* name;
  std::vector<int> weights;
  bool whole_experts = false;
  bool cuda = false;
  const char* split = nullptr;  // Or else DividedPlan's.
  std::optional<Tiering> tiering;
};

const Ranks kRanks[] = {
    {"Cpu1", {1}},
    {"Cpu2", {1, 1}},
    {"Cpu3", {1, 1, 1}},
    {"Cpu3WholeExperts", {3, 1, 4}, true},
    {"Cpu4", {1, 1, 1, 1}},
    {"Cpu4TwoIdle", {0, 5, 0, 3}},
    {.name = "Cpu2Layer", .weights = {1, 1}, .split = "layer"},
#ifdef YOKE_CUDA
    {"Cuda", {1}, false, true},
#endif
};

constexpr Tiering kFewOnCpu = {.slots = 3, .path = v1::PROMPT_PATH_CPU, .hot = 0.6};
constexpr Tiering kHalfOwn = {.slots = 8, .path = v1::PROMPT_PATH_OWN, .resident = 0.2, .hot = 0.5};
constexpr Tiering kHalfBorrowed = {.slots = 8, .path = v1::PROMPT_PATH_BORROWED};
constexpr Tiering kShared = {.slots = 3, .path = v1::PROMPT_PATH_SHARED};
constexpr Tiering kInPages = {.slots = 99, .path = v1::PROMPT_PATH_CPU, .borrows_pages = true};

const Ranks kTieredRanks[] = {
    {.name = "Cpu1InPages", .weights = {1}, .tiering = kInPages},
    {.name = "Cpu2Pools", .weights = {1, 1}, .tiering = {{.hot = 0.3, .cold = 0.3}}},
    {.name = "Cpu1FewSlots", .weights = {1}, .tiering = kFewOnCpu},
    {.name = "Cpu2Own", .weights = {1, 1}, .tiering = kHalfOwn},
    {.name = "Cpu2Borrowed", .weights = {1, 2}, .split = "expert", .tiering = kHalfBorrowed},
    {.name = "Cpu2Shared", .weights = {1, 1}, .split = "layer", .tiering = kShared},
#ifdef YOKE_CUDA
    {.name = "CudaInPages", .weights = {1}, .cuda = true, .tiering = kInPages},
    {.name = "CudaFewSlots", .weights = {1}, .cuda = true, .tiering = kFewOnCpu},
    {.name = "CudaOwn", .weights = {1}, .cuda = true, .tiering = kHalfOwn},
    {.name = "CudaBorrowed", .weights = {1}, .cuda = true, .tiering = kHalfBorrowed},
#endif
};

const Ranks kSequenceRanks[] = {
    {"Cpu3", {1, 1, 1}},
    {.name = "Cpu2Layer", .weights = {1, 1}, .split = "layer"},
    {.name = "Cpu1InPages", .weights = {1}, .tiering = kInPages},
#ifdef YOKE_CUDA
    {"Cuda", {1}, false, true},
    {.name = "CudaBorrowed", .weights = {1}, .cuda = true, .tiering = kHalfBorrowed},
#endif
};

constexpr Tiering kHalfOnCpu = {.slots = 8, .path = v1::PROMPT_PATH_CPU, .hot = 0.8};

const Ranks kVerifyRanks[] = {
    {.name = "Cpu1FewSlots", .weights = {1}, .tiering = kFewOnCpu},
    {.name = "Cpu1InPages", .weights = {1}, .tiering = kInPages},
    {.name = "Cpu2Layer", .weights = {1, 1}, .split = "layer", .tiering = kHalfOnCpu},
#ifdef YOKE_CUDA
    {.name = "CudaFewSlots", .weights = {1}, .cuda = true, .tiering = kFewOnCpu},
    {.name = "CudaHalf", .weights = {1}, .cuda = true, .tiering = kHalfOnCpu},
    {.name = "CudaInPages", .weights = {1}, .cuda = true, .tiering = kInPages},
#endif
};

class ReferenceTest : public ::testing::TestWithParam<std::tuple<std::string, Ranks>> {
 protected:
  void SetUp() override {
    if (ranks_.split != nullptr) {
      ASSERT_OK(
          SplitModel(model_, ranks_.split, {ranks_.weights.begin(), ranks_.weights.end()}, plan_));
    }
#ifdef YOKE_CUDA
    if (ranks_.cuda) {
      make_backend_ = [] { return MakeCudaBackend(""); };
      const absl::Status status = make_backend_().status();
      if (absl::IsNotFound(status)) GTEST_SKIP() << status;
      plan_.mutable_ranks(0)->set_gpu(0);
    }
#endif
    if (ranks_.tiering) AddTiers(model_, *ranks_.tiering, plan_);
  }

  // After an underscore, a name may give a variant that has the reference's results.
  std::filesystem::path PathOfModel() const {
    if (name_ == reference_) return ReferencePath(name_);
    return folder_.WriteGguf(name_ == "qwen3moe_uneven" ? UnevenQwen3Moe()
                                                        : WithScales(ReadReference(reference_)));
  }

  // A cache's misses are summed apart from its hits.
  bool IsBitExact() const { return !ranks_.cuda && plan_.own_rows() == 0; }

  absl::StatusOr<std::vector<Outputs>> Play() const {
    return RunScript(model_, plan_, script_, make_backend_);
  }

  const std::string name_ = std::get<0>(GetParam());
  const Ranks ranks_ = std::get<1>(GetParam());
  const std::string reference_ = name_.substr(0, name_.find('_'));
  const Expected expected_ = ReadExpected(reference_);
  const ModelFolder folder_;
  const ModelSpec model_ = OpenModel(PathOfModel()).value();
  v1::Plan plan_ = DividedPlan(model_, ranks_.weights, ranks_.whole_experts);
  Script script_{plan_};
  MakeBackend make_backend_ = OneCpuThread;
};

TEST_P(ReferenceTest, MatchesInOneChunkInOddChunksAndTokenByToken) {
  Score(script_, 0, expected_.tokens, {kTokens});
  Score(script_, 1, expected_.tokens, {7, 1, 67, 2, 33});
  Score(script_, 2, expected_.tokens, {1});
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, Play());
  for (int slot = 0; slot < 3; ++slot) {
    SCOPED_TRACE(slot);
    ExpectScores(slots[slot], expected_);
    if (IsBitExact()) ExpectBitEqual(slots[slot], slots[0]);
  }
}

// Sequences join one by one, so steps mix prefill chunks with decode tokens, and decode steps take
// every size.
TEST_P(ReferenceTest, MatchesInABatch) {
  constexpr int kAlone = 6;
  Score(script_, kAlone, expected_.tokens, {kTokens});
  std::vector<int> left(kAlone, kTokens);
  for (int turn = 0; std::ranges::max(left) > 0; ++turn) {
    script_.Step();
    for (int slot = kAlone - 1; slot >= 0; --slot) {
      const int age = turn - 4 * slot;
      if (age == 0) script_.Admit(slot, expected_.tokens);
      const int rows = std::min(left[slot], age == 0 || turn == 40 + slot % 2 ? 9 + 11 * slot : 1);
      if (age < 0 || rows == 0) continue;
      script_.Chunk(slot, rows, rows);
      left[slot] -= rows;
    }
  }
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, Play());
  for (int slot = 0; slot < kAlone; ++slot) {
    SCOPED_TRACE(slot);
    ExpectScores(slots[slot], expected_);
    if (IsBitExact()) ExpectBitEqual(slots[slot], slots[kAlone]);
  }
}

// 8-bit noise may flip a near tie, in which the best token and the second may each be off by the
// limit. There the drawn token is withheld, and the expected one is fed in its place.
TEST_P(ReferenceTest, GeneratesTheGreedyTokens) {
  const auto is_near_tie = [&](size_t i) {
    return expected_.quantised && expected_.margins[i] <= 2 * kQuantisedNearlyAll;
  };
  // The slot has held another sequence before.
  script_.Step().Admit(3, {expected_.tokens.rbegin(), expected_.tokens.rend()}).Chunk(3, 100, 0);
  script_.Step().Admit(3, expected_.prompt).Chunk(3, 1, 0);
  for (size_t i = 0; i < expected_.greedy.size(); ++i) {
    script_.Step();
    if (is_near_tie(i)) script_.WithholdTokens();
    if (i > 0 && is_near_tie(i - 1)) {
      script_.Feed(3, expected_.greedy[i - 1]);
    } else {
      script_.Chunk(3, i == 0 ? static_cast<int>(expected_.prompt.size()) - 1 : 1, 1);
    }
  }
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, Play());
  ASSERT_EQ(slots[3].size(), expected_.greedy.size());
  for (size_t i = 0; i < slots[3].size(); ++i) {
    const internal::OutputToken& drawn = slots[3][i];
    ASSERT_EQ(drawn.token(), is_near_tie(i) ? drawn.top_tokens(0) : expected_.greedy[i]) << i;
    EXPECT_LE(drawn.logprob() - LogprobOf(drawn, expected_.greedy[i]), kQuantisedNearlyAll) << i;
  }
}

TEST_P(ReferenceTest, GoesOnFromWithheldTokensThatAreFedBack) {
  constexpr int kFed = 20;
  // Or else the two slots would differ in which experts the CPU computes.
  plan_.set_exact(true);
  const std::vector<int>& tokens = expected_.tokens;
  script_.Step().Admit(0, tokens).Chunk(0, 1, 1);
  script_.Step().WithholdTokens().Admit(1, {tokens[0]}).Chunk(1, 1, 1);
  for (int i = 1; i < kFed; ++i) {
    script_.Step().Chunk(0, 1, 1).Step().WithholdTokens().Feed(1, tokens[i]);
  }
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, Play());
  for (int i = 0; i < kFed; ++i) {
    EXPECT_EQ(slots[1][i].token(), slots[0][i].top_tokens(0));
    EXPECT_FLOAT_EQ(slots[1][i].top_logprobs(0), slots[0][i].top_logprobs(0));
  }
}

class SequenceTest : public ReferenceTest {};

TEST_P(SequenceTest, GoesOnFromMarksWithinAChunk) {
  script_.Step().Admit(0, expected_.tokens).Chunk(0, 10, 10);
  script_.Step().Chunk(0, kTokens - 10, kTokens - 10).CheckpointAfter(1, 0).CheckpointAfter(121, 1);
  const int positions[] = {11, 131};
  for (int i = 0; i < 2; ++i) {
    const int rows = kTokens - positions[i];
    script_.Step()
        .Admit(1 + i, expected_.tokens)
        .Resume(i, positions[i], 0)
        .Chunk(1 + i, rows, rows);
  }
  ASSERT_OK_AND_ASSIGN(std::vector<Outputs> slots, Play());
  for (int i = 0; i < 2; ++i) {
    Outputs& resumed = slots[1 + i];
    resumed.insert(resumed.begin(), slots[0].begin(), slots[0].begin() + positions[i]);
    ExpectScores(resumed, expected_);
    if (IsBitExact()) ExpectBitEqual(resumed, slots[0]);
  }
}

// Whatever is drawn first halts the slot, so its state stays that of the prompt.
TEST_P(SequenceTest, StepsPastAHaltingTokenLeaveTheState) {
  constexpr int kPrompt = 70;
  script_.Step().Admit(0, {expected_.tokens.begin(), expected_.tokens.begin() + kPrompt});
  for (const auto& [token, logprob] : expected_.top[kPrompt - 1]) script_.HaltAt(token);
  script_.Chunk(0, kPrompt, kPrompt);
  for (int i = 0; i < 3; ++i) script_.Step().Chunk(0, 1, 1);
  script_.Step().Save(0, 0).Admit(1, expected_.tokens).Resume(0, kPrompt, 0);
  script_.Chunk(1, kTokens - kPrompt, kTokens - kPrompt);
  ASSERT_OK_AND_ASSIGN(std::vector<Outputs> slots, Play());
  slots[0].resize(kPrompt);
  slots[0].back().set_token(expected_.tokens[kPrompt]);
  slots[0].back().set_logprob(static_cast<float>(expected_.next_logprob[kPrompt - 1]));
  slots[0].insert(slots[0].end(), slots[1].begin(), slots[1].end());
  ExpectScores(slots[0], expected_);
}

TEST_P(SequenceTest, MatchesWithKeysAndValuesIn8Bits) {
  plan_.set_kv_int8(true);
  Score(script_, 0, expected_.tokens, {70, 1, 1, 33});
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, Play());
  Expected rounded = expected_;
  rounded.quantised = true;
  ExpectScores(slots[0], rounded);
}

// With an expert cache, those of 2, 4 and 8 rows are graphs.
class VerifyBatchTest : public ReferenceTest {};

TEST_P(VerifyBatchTest, MatchesInEachSize) {
  Score(script_, 0, expected_.tokens, {2, 4, 1, 8, 3});
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, Play());
  ExpectScores(slots[0], expected_);
}

TEST_P(VerifyBatchTest, GoesOnFromEachRowOfAGraph) {
  constexpr int kBefore = 125;  // Batches then cross the end of a page, and of a 128:1 entry.
  plan_.set_parked_states(kMaxStepCheckpoints);
  for (const int rows : {2, 4, 8}) {
    Script script(plan_);
    script.Step().Admit(0, expected_.tokens).Chunk(0, kBefore, kBefore).Step().Chunk(0, rows, rows);
    for (int kept = 1; kept < rows; ++kept) script.CheckpointAfter(kept, kept - 1);
    for (int kept = 1; kept < rows; ++kept) {
      const int rest = kTokens - kBefore - kept;
      script.Step().Admit(1, expected_.tokens).Resume(kept - 1, kBefore + kept, 0);
      script.Chunk(1, rest, rest);
    }
    ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
    auto rest = slots[1].begin();
    for (int kept = 1; kept < rows; ++kept) {
      SCOPED_TRACE(absl::StrCat(kept, " of ", rows));
      Outputs whole(slots[0].begin(), slots[0].begin() + kBefore + kept);
      while (whole.size() < kTokens) whole.push_back(*rest++);
      ExpectScores(whole, expected_);
    }
  }
}

std::string NameOf(const ::testing::TestParamInfo<ReferenceTest::ParamType>& test) {
  std::string name = std::get<0>(test.param) + "_" + std::get<1>(test.param).name;
  std::ranges::replace(name, '-', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(Models, ReferenceTest,
                         ::testing::Combine(::testing::Values("llama", "qwen3moe", "qwen3moe-quant",
                                                              "qwen35moe", "qwen4exp",
                                                              "qwen4exp-unmerged", "deepseek4",
                                                              "gemma4", "glm5-next", "deepseek41"),
                                            ::testing::ValuesIn(kRanks)),
                         NameOf);
INSTANTIATE_TEST_SUITE_P(Tiers, ReferenceTest,
                         ::testing::Combine(::testing::Values("qwen3moe", "qwen3moe-quant",
                                                              "qwen35moe", "qwen4exp", "deepseek4",
                                                              "glm4moe", "gpt-oss", "gemma4",
                                                              "glm5-next", "deepseek41"),
                                            ::testing::ValuesIn(kTieredRanks)),
                         NameOf);

// Families whose blocks the models above already take through every kind of rank.
const Ranks kFamilyRanks[] = {
    {"Cpu1", {1}},
    {"Cpu4", {1, 1, 1, 1}},
    {.name = "Cpu2Layer", .weights = {1, 1}, .split = "layer"},
#ifdef YOKE_CUDA
    {"Cuda", {1}, false, true},
#endif
};

INSTANTIATE_TEST_SUITE_P(Families, ReferenceTest,
                         ::testing::Combine(::testing::Values("qwen35", "glm4moe", "gpt-oss"),
                                            ::testing::ValuesIn(kFamilyRanks)),
                         NameOf);

INSTANTIATE_TEST_SUITE_P(Models, SequenceTest,
                         ::testing::Combine(::testing::Values("qwen3moe", "qwen35moe", "qwen4exp",
                                                              "deepseek4", "gpt-oss", "gemma4",
                                                              "glm5-next", "deepseek41"),
                                            ::testing::ValuesIn(kSequenceRanks)),
                         NameOf);

// Its layers share entries, choices and the streams' weights, which must cross every cut.
const Ranks kCutRanks[] = {
    {.name = "Cpu7Layer", .weights = std::vector(7, 1), .split = "layer"},
    {.name = "Cpu3Expert", .weights = {1, 1, 1}, .split = "expert"},
};

INSTANTIATE_TEST_SUITE_P(Cuts, SequenceTest,
                         ::testing::Combine(::testing::Values("deepseek41"),
                                            ::testing::ValuesIn(kCutRanks)),
                         NameOf);

INSTANTIATE_TEST_SUITE_P(Tiers, VerifyBatchTest,
                         ::testing::Combine(::testing::Values("qwen3moe", "qwen35moe", "qwen4exp",
                                                              "deepseek4", "glm4moe", "gpt-oss",
                                                              "gemma4", "glm5-next", "deepseek41"),
                                            ::testing::ValuesIn(kVerifyRanks)),
                         NameOf);

const Ranks kVariantRanks[] = {
    {"Cpu3", {1, 1, 1}},
    {.name = "Cpu1FewSlots", .weights = {1}, .tiering = kFewOnCpu},
    {.name = "Cpu2Own", .weights = {1, 1}, .tiering = kHalfOwn},
#ifdef YOKE_CUDA
    {"Cuda", {1}, false, true},
    {.name = "CudaFewSlots", .weights = {1}, .cuda = true, .tiering = kFewOnCpu},
    {.name = "CudaOwn", .weights = {1}, .cuda = true, .tiering = kHalfOwn},
#endif
};

INSTANTIATE_TEST_SUITE_P(Variants, ReferenceTest,
                         ::testing::Combine(::testing::Values("qwen4exp-unmerged_scaled",
                                                              "gpt-oss_scaled", "gemma4_scaled",
                                                              "qwen3moe_uneven"),
                                            ::testing::ValuesIn(kVariantRanks)),
                         NameOf);

class LayoutTest : public ::testing::Test {
 protected:
  static Outputs ScoresOf(const std::filesystem::path& path, const Expected& expected) {
    const ModelSpec model = OpenModel(path).value();
    v1::Plan plan = DividedPlan(model, {1, 1});
    plan.set_context(2 * plan.context());
    plan.set_kv_pages(2 * plan.kv_pages());
    Script script(plan);
    Score(script, 0, expected.tokens, {kTokens});
    return RunScript(model, plan, script).value()[0];
  }

  const ModelFolder folder_;
  const Expected llama_ = ReadExpected("llama");
  const Expected qwen_ = ReadExpected("qwen3moe");
};

TEST_F(LayoutTest, SplitGguf) {
  ExpectScores(ScoresOf(folder_.WriteSplitGguf(ReadReference("qwen3moe"), 3)[1], qwen_), qwen_);
}

TEST_F(LayoutTest, FusedGguf) {
  ExpectScores(ScoresOf(folder_.WriteGguf(FusedQwen3Moe()), qwen_), qwen_);
}

TEST_F(LayoutTest, HuggingFaceLlama) {
  ExpectScores(ScoresOf(folder_.WriteHuggingFace(HuggingFaceLlama()), llama_), llama_);
}

TEST_F(LayoutTest, HuggingFaceQwen3Moe) {
  for (const bool fused : {false, true}) {
    ExpectScores(ScoresOf(folder_.WriteHuggingFace(HuggingFaceQwen3Moe(fused), 3), qwen_), qwen_);
  }
}

TEST_F(LayoutTest, Granite) {
  ExpectScores(ScoresOf(folder_.WriteGguf(Granite()), llama_), llama_);
  ExpectScores(ScoresOf(folder_.WriteHuggingFace(HuggingFaceGranite()), llama_), llama_);
}

TEST_F(LayoutTest, DenseGranite) {
  ExpectScores(ScoresOf(folder_.WriteGguf(DenseGranite()), llama_), llama_);
  ExpectScores(ScoresOf(folder_.WriteHuggingFace(HuggingFaceGranite4()), llama_), llama_);
}

// These are published quantised, and float weights allow a far closer check. The long case has
// three of DeepSeek's 128:1 entries.
class FloatWeightsTest : public ReferenceTest {};

TEST_P(FloatWeightsTest, MatchesInALongCase) {
  const auto json =
      nlohmann::json::parse(std::ifstream("tests/data/reference/" + name_ + ".json"))["long"];
  const Expected expected = {false, json["tokens"], json["top"], json["next_logprob"]};
  const ModelFolder folder;
  const ModelSpec model =
      OpenModel(folder.WriteGguf(WithFloatWeights(ReadReference(name_)))).value();
  v1::Plan plan = DividedPlan(model, ranks_.weights);
  plan.set_context(2 * plan.context());
  plan.set_kv_pages(2 * plan.kv_pages());
  plan.mutable_ranks(0)->set_gpu(plan_.ranks(0).gpu());
  if (ranks_.tiering) AddTiers(model, *ranks_.tiering, plan);
  Script script(plan);
  Score(script, 0, expected.tokens, {kTokens, 1, 9, 1, 3});
  if (ranks_.cuda) Score(script, 1, expected.tokens, {1});
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model, plan, script, make_backend_));
  for (int slot = 0; slot <= (ranks_.cuda ? 1 : 0); ++slot) ExpectScores(slots[slot], expected);
}

const Ranks kFloatRanks[] = {
    {"Cpu2", {1, 1}},
    {.name = "Cpu1FewSlots", .weights = {1}, .tiering = kFewOnCpu},
#ifdef YOKE_CUDA
    {"Cuda", {1}, false, true},
    {.name = "CudaFewSlots", .weights = {1}, .cuda = true, .tiering = kFewOnCpu},
#endif
};

INSTANTIATE_TEST_SUITE_P(Models, FloatWeightsTest,
                         ::testing::Combine(::testing::Values("deepseek4", "gpt-oss", "gemma4",
                                                              "glm5-next", "deepseek41"),
                                            ::testing::ValuesIn(kFloatRanks)),
                         NameOf);

// What another model must give to equal the one that gave `outputs` for the tokens of `expected`.
Expected Like(const Outputs& outputs, Expected expected) {
  for (int i = 0; i < kTokens; ++i) {
    if (i + 1 < kTokens) expected.next_logprob[i] = outputs[i].logprob();
    expected.top[i] = {{outputs[i].top_tokens(0), outputs[i].top_logprobs(0)}};
  }
  return expected;
}

// Families and layouts without a reference file of their own, on each kind of rank.
class RelativeTest : public ReferenceTest {
 protected:
  Outputs ScoresOf(const std::filesystem::path& path, const Expected& expected) const {
    const ModelSpec model = OpenModel(path).value();
    EXPECT_THAT(model.unknown_settings, ::testing::IsEmpty());
    v1::Plan plan = DividedPlan(model, ranks_.weights);
    plan.mutable_ranks(0)->set_gpu(plan_.ranks(0).gpu());
    Script script(plan);
    Score(script, 0, expected.tokens, {67, 1, 1, 7, 33});
    return RunScript(model, plan, script, make_backend_).value()[0];
  }
  Outputs ScoresOf(const TestModel& model, const Expected& expected) const {
    const ModelFolder folder;
    const bool is_gguf = model.metadata.contains("general.architecture");
    return ScoresOf(is_gguf ? folder.WriteGguf(model) : folder.WriteHuggingFace(model), expected);
  }
  void ExpectMatches(const TestModel& model, const Expected& expected) const {
    ExpectScores(ScoresOf(model, expected), expected);
  }
};

TEST_P(RelativeTest, Qwen3VlMoe) { ExpectMatches(Qwen3VlMoe(), expected_); }

TEST_P(RelativeTest, Qwen3NextAndOllamasLayout) {
  const Expected expected = ReadExpected("qwen35moe");
  for (const bool variant : {false, true}) {
    ExpectMatches(Qwen3Next(variant), expected);
    ExpectMatches(OllamaQwen35Moe(variant), expected);
  }
}

TEST_P(RelativeTest, Qwen2) {
  constexpr float kBias = 0.25;
  const Expected llama = ReadExpected("llama");
  ExpectMatches(Qwen2(0), llama);
  const Expected biased = Like(ScoresOf(GlmThatEqualsQwen2(kBias), llama), llama);
  ASSERT_GT(std::abs(biased.next_logprob[9] - llama.next_logprob[9]), 0.05);
  ExpectMatches(Qwen2(kBias), biased);
  ExpectMatches(HuggingFaceQwen2(kBias), biased);
}

TEST_P(RelativeTest, LlamaWithBiasesOrExperts) {
  const Expected llama = ReadExpected("llama");
  ExpectMatches(LlamaWithBiases(0.25), Like(ScoresOf(HuggingFaceQwen2(0.25), llama), llama));
  ExpectMatches(LlamaWithExperts(), llama);
}

TEST_P(RelativeTest, SettingsThatAreListedOrLeftOut) {
  TestModel listed = ReadReference("gpt-oss");
  listed.metadata["gpt-oss.attention.sliding_window_pattern"] = std::vector<int64_t>{1, 0, 1, 0};
  ExpectMatches(listed, ReadExpected("gpt-oss"));
  TestModel terse = ReadReference("qwen35moe");
  terse.metadata.erase("qwen35moe.expert_feed_forward_length");
  terse.metadata.erase("qwen35moe.expert_shared_feed_forward_length");
  ExpectMatches(terse, ReadExpected("qwen35moe"));
}

TEST_P(RelativeTest, DenseGemma4) {
  const Expected gemma = ReadExpected("gemma4");
  ExpectMatches(DenseGemma4(), Like(ScoresOf(Gemma4OfSilentExperts(), gemma), gemma));
}

TEST_P(RelativeTest, Glm5NextInOtherForms) {
  const Expected expected = ReadExpected("glm5-next");
  ExpectMatches(Glm5NextThatReusesAChoice(), expected);
  ExpectMatches(EarlyGlm5Next(), expected);
}

TEST_P(RelativeTest, ValuesThatAreNarrowerThanKeys) {
  const Outputs padded = ScoresOf(Qwen3MoeOfHalfValues(true), expected_);
  ExpectMatches(Qwen3MoeOfHalfValues(false), Like(padded, expected_));
}

const Ranks kRelativeRanks[] = {
    {"Cpu1", {1}},
    {"Cpu2", {1, 1}},
    {"Cpu4", {1, 1, 1, 1}},
#ifdef YOKE_CUDA
    {"Cuda", {1}, false, true},
#endif
};

INSTANTIATE_TEST_SUITE_P(Families, RelativeTest,
                         ::testing::Combine(::testing::Values("qwen3moe"),
                                            ::testing::ValuesIn(kRelativeRanks)),
                         NameOf);

TEST_F(LayoutTest, DenseQwen3EqualsAMixtureOfEqualExperts) {
  const Expected expected =
      Like(ScoresOf(folder_.WriteGguf(Qwen3MoeOfEqualExperts()), qwen_), qwen_);
  ExpectScores(ScoresOf(folder_.WriteGguf(Qwen3()), expected), expected);
  ExpectScores(ScoresOf(folder_.WriteHuggingFace(HuggingFaceQwen3()), expected), expected);
}

TEST(SamplingTest, ASeedGivesTheSameTokensInAnySlotAndAfterReadmission) {
  constexpr int kDrawn = 20;
  const ModelSpec model = OpenModel(ReferencePath("llama")).value();
  const v1::Plan plan = DividedPlan(model, {1, 2});
  const auto admit = [](Script& script, int slot, const std::vector<int>& tokens, uint64_t seed) {
    internal::SamplingParams& rule = script.Step().Admit(slot, tokens).last_sampling();
    rule.set_temperature(2);
    rule.set_top_logprobs(slot);
    rule.set_seed(seed);
    script.Chunk(slot, static_cast<int>(tokens.size()), 1);
  };
  Script first(plan);
  for (int slot = 0; slot < 3; ++slot) admit(first, slot, {1, 2, 3}, slot / 2);
  for (int i = 1; i < kDrawn; ++i) first.Step().Chunk(2, 1, 1).Chunk(0, 1, 1).Chunk(1, 1, 1);
  ASSERT_OK_AND_ASSIGN(const std::vector<Outputs> slots, RunScript(model, plan, first));
  const std::vector<int> drawn = TokensOf(slots[0]);
  EXPECT_EQ(TokensOf(slots[1]), drawn);
  EXPECT_NE(TokensOf(slots[2]), drawn);
  for (int slot = 0; slot < 3; ++slot) EXPECT_EQ(slots[slot].back().top_tokens_size(), slot);

  std::vector<int> known = {1, 2, 3};
  known.insert(known.end(), drawn.begin(), drawn.end() - 1);
  Script second(plan);
  admit(second, 4, known, 0);
  EXPECT_EQ(RunScript(model, plan, second).value()[4][0].token(), drawn.back());
}

}  // namespace
}  // namespace yoke::testing
