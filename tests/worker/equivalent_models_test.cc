// File layouts and families without reference values of their own, against models that they equal.
#include "tests/worker/reference_fixture.h"

namespace yoke::testing::reference {
namespace {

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

}  // namespace
}  // namespace yoke::testing::reference
