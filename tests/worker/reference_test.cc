// Whole models against the values in tests/data/reference, whose README gives the tolerances.
#include "absl/strings/str_cat.h"
#include "tests/worker/reference_fixture.h"

namespace yoke::testing::reference {
namespace {

std::vector<int> TokensOf(const Outputs& outputs) {
  std::vector<int> tokens;
  for (const internal::OutputToken& output : outputs) tokens.push_back(output.token());
  return tokens;
}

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

TEST_P(VerifyBatchTest, GoesOnFromSeveralBatchesInOneStep) {
  struct Batch {
    int position, rows, kept;
  };
  constexpr Batch kBatches[] = {{62, 4, 2}, {20, 1, 1}, {126, 2, 1}, {9, 4, 3}};
  constexpr int kResumed = std::size(kBatches);  // A slot.
  plan_.set_parked_states(kMaxStepCheckpoints);
  Script script(plan_);
  for (int slot = 0; const auto [position, rows, kept] : kBatches) {
    script.Step().Admit(slot, expected_.tokens).Chunk(slot, position, position);
    ++slot;
  }
  script.Step();
  for (int slot = 0; const auto [position, rows, kept] : kBatches) {
    script.Chunk(slot, rows, rows);
    if (kept < rows) script.CheckpointAfter(kept, slot);
    ++slot;
  }
  script.Step().Save(1, 1);
  for (int slot = 0; const auto [position, rows, kept] : kBatches) {
    const int rest = kTokens - position - kept;
    script.Step().Admit(kResumed, expected_.tokens).Resume(slot, position + kept, slot);
    script.Chunk(kResumed, rest, rest);
    ++slot;
  }
  ASSERT_OK_AND_ASSIGN(const auto slots, RunScript(model_, plan_, script, make_backend_));
  auto rest = slots[kResumed].begin();
  for (int slot = 0; const auto [position, rows, kept] : kBatches) {
    SCOPED_TRACE(slot);
    Outputs whole(slots[slot].begin(), slots[slot].begin() + position + kept);
    while (whole.size() < kTokens) whole.push_back(*rest++);
    ExpectScores(whole, expected_);
    ++slot;
  }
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
}  // namespace yoke::testing::reference
