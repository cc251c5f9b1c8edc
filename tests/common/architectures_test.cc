#include <cmath>

#include "common/model/rank_layout.h"
#include "common/model/sharding.h"
#include "tests/common/models/test_plan.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using namespace std::string_literals;

absl::StatusOr<ModelSpec> Describe(const TestModel& model) {
  const ModelFolder folder;
  return OpenModel(model.metadata.contains("model_type") ? folder.WriteHuggingFace(model)
                                                         : folder.WriteGguf(model));
}

struct BadSetting {
  const char* key;
  Metadata::Value value;
  const char* message;
};

void ExpectRefused(const TestModel& intact, const std::vector<BadSetting>& settings) {
  ASSERT_OK(Describe(intact));
  for (const auto& [key, value, message] : settings) {
    TestModel model = intact;
    model.metadata[key] = value;
    EXPECT_THAT(Describe(model).status(), FailsWith(message)) << key;
  }
}

TEST(ModelSpecTest, DescribesAMixture) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, OpenModel(ReferencePath("qwen3moe")));
  EXPECT_EQ(model.architecture, "qwen3moe");
  EXPECT_EQ(model.trained_context, 8192);
  const Mixer& mixer = model.layers[1].mixer;
  EXPECT_EQ(std::tuple(model.vocabulary, model.hidden, mixer.heads, mixer.group),
            std::tuple(512, 128, 8, 2));
  const FeedForward& ffn = model.layers[1].ffn;
  EXPECT_EQ(std::tuple(ffn.dense_width(), model.experts, model.experts_per_row, ffn.expert_width()),
            std::tuple(0, 8, 2, 64));
  EXPECT_EQ(model.layers.size(), 2);
  EXPECT_NE(model.head.data, model.embedding.data);
}

TEST(ModelSpecTest, BothFormatsGiveLlama3Frequencies) {
  ASSERT_OK_AND_ASSIGN(const ModelSpec gguf, OpenModel(ReferencePath("llama")));
  TestModel older = HuggingFaceLlama();
  TestModel newer{.tensors = older.tensors};
  for (const auto& [key, value] : older.metadata) {
    const bool moves = key.starts_with("rope_");
    newer.metadata[moves ? "rope_parameters." + key.substr(key.find('.') + 1) : key] = value;
  }
  for (const TestModel* model : {&older, &newer}) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec spec, Describe(*model));
    ASSERT_EQ(spec.rope.frequencies.size(), 32);
    for (int i = 0; i < 32; ++i)
      EXPECT_NEAR(spec.rope.frequencies[i] / gguf.rope.frequencies[i], 1, 1e-5) << i;
  }
}

TEST(ModelSpecTest, NamesTheGgufSettingThatItCannotHonour) {
  ExpectRefused(
      ReadReference("qwen3moe"),
      {
          {"general.architecture", "mamba"s,
           "unknown architecture \"mamba\"; Yoke runs llama, qwen3"},
          {"qwen3moe.block_count", 3, "\"blk.2.attn_q.weight\" is missing"},
          {"qwen3moe.block_count", 1, "unknown tensor \"blk.1."},
          {"qwen3moe.block_count", "two"s, "should be an integer"},
          {"qwen3moe.embedding_length", 256,
           "has the shape [512, 128], but the model's settings call for [512, 256]"},
          {"qwen3moe.embedding_length", 100, "must be a multiple of 32"},
          {"qwen3moe.attention.head_count", 0, "head_count is 0"},
          {"qwen3moe.attention.head_count_kv", 3, "8 heads cannot share 3 KV heads"},
          {"qwen3moe.attention.head_count_kv", std::vector<int64_t>{4, 2},
           "\"blk.1.attn_k.weight\" has the shape [256, 128], but"},
          {"qwen3moe.attention.value_length", 128,
           "value_length is 128, but Yoke supports 1 to 64"},
          {"qwen3moe.attention.key_length", 96,
           "96 wide (qwen3moe.attention.key_length), but Yoke supports 64, 128, 256, 512"},
          {"qwen3moe.attention.layer_norm_rms_epsilon", std::nan(""),
           "must be positive and finite"},
          {"qwen3moe.attention.sliding_window", 128, "sliding-window"},
          {"qwen3moe.expert_count", 1024, "expert_count is 1024, but Yoke supports 1 to 512"},
          {"qwen3moe.expert_used_count", 9, "expert_used_count is 9"},
          {"qwen3moe.expert_used_count", std::vector<int64_t>{2, 3}, "holds both 2 and 3"},
          {"qwen3moe.rope.scaling.type", "longrope"s, "RoPE scaling \"longrope\""},
          {"qwen3moe.rope.scaling.type", "yarn"s, "rope.scaling.factor"},
          {"qwen3moe.rope.scaling.factor", 4.0, "RoPE scaling \"linear\""},
          {"qwen3moe.rope.dimension_count", 33, "must be even"},
      });
  ExpectRefused(ReadReference("llama"),
                {{"llama.expert_count", 8, "expert_count asks for experts"}});
}

TEST(ModelSpecTest, NamesTheConfigSettingThatItCannotHonour) {
  ExpectRefused(HuggingFaceQwen3Moe(false),
                {
                    {"model_type", "gpt2"s, "unknown architecture \"gpt2\""},
                    {"norm_topk_prob", false, "norm_topk_prob is not set"},
                    {"attention_bias", true, "\"attention_bias\" asks for biases"},
                    {"use_sliding_window", true, "sliding-window"},
                    {"layer_types", std::vector{"full_attention"s, "sliding_attention"s},
                     "\"sliding_attention\""},
                    {"hidden_act", "gelu"s, "activation \"gelu\""},
                    {"rope_parameters.rope_type", "longrope"s, "RoPE scaling \"longrope\""},
                    {"rope_scaling.type", "dynamic"s, "RoPE scaling \"dynamic\""},
                    {"partial_rotary_factor", 0.5, "partial_rotary_factor is 0.5"},
                });
  ExpectRefused(HuggingFaceLlama(),
                {{"tie_word_embeddings", false, "\"lm_head.weight\" is missing"}});
}

// `settings` pairs a key with a value that changes results, and one that does not.
using OnAndOff = std::vector<std::tuple<const char*, Metadata::Value, Metadata::Value>>;

void ExpectRefusedUnlessOff(const TestModel& intact, const OnAndOff& settings) {
  TestModel all_off = intact;
  for (const auto& [key, on, off] : settings) {
    TestModel model = intact;
    model.metadata[key] = on;
    EXPECT_THAT(Describe(model).status(), FailsWith(key));
    all_off.metadata[key] = off;
  }
  ASSERT_OK_AND_ASSIGN(const ModelSpec spec, Describe(all_off));
  EXPECT_THAT(spec.unknown_settings, ::testing::IsEmpty());
}

TEST(ModelSpecTest, RefusesAGgufSettingOfAnyNamespaceThatChangesResults) {
  using List = std::vector<int64_t>;
  ExpectRefusedUnlessOff(
      ReadReference("qwen3moe"),
      {{"general.type", "adapter"s, "model"s},
       {"prism.hadamard.tied_output", true, false},
       {"qwen3moe.attention.causal", false, true},
       {"qwen3moe.attention.clamp_kqv", 8.0, 0.0},
       {"qwen3moe.attention.max_alibi_bias", 8.0, 0.0},
       {"qwen3moe.attention.rope_pattern", List{1, 0}, List{1, 1}},
       {"qwen3moe.attention.scale", 0.25, 0.125},
       {"qwen3moe.attn_logit_softcapping", 50.0, 0.0},
       {"qwen3moe.embedding_length_out", 2, 128},
       {"qwen3moe.embedding_scale", 12.0, 1.0},
       {"qwen3moe.expert_group_count", 2, 1},
       {"qwen3moe.expert_used_count", List{2, 1}, List{2, 2}},
       {"qwen3moe.final_logit_softcapping", 30.0, 0.0},
       {"qwen3moe.hidden_activation", "gelu"s, "silu"s},
       {"qwen3moe.pooling_type", 3, 0},
       {"qwen3moe.rope.dimension_sections", List{8, 8, 8, 8}, List{11, 11, 10, 0}},
       {"qwen3moe.rope.scaling.attn_factor", 1.2, 1.0},
       {"qwen3moe.rope.section_order", "xytz"s, "tyxz"s},
       {"qwen3moe.swiglu_clamp_exp", std::vector{0.0, 7.0}, std::vector{0.0, 0.0}},
       {"tokenizer.ggml.add_eos_token", true, false},
       {"tokenizer.ggml.add_space_prefix", true, false},
       {"tokenizer.ggml.normalizer.lowercase", true, false}});
  TestModel rotated = ReadReference("qwen3moe");
  rotated.metadata.insert({{"prism.hadamard.block_size", 32}, {"prism.hadamard.version", 1}});
  EXPECT_THAT(Describe(rotated).status(), FailsWith("prism.hadamard.version"));
}

TEST(ModelSpecTest, RefusesAConfigSettingThatChangesResults) {
  using List = std::vector<int64_t>;
  ExpectRefusedUnlessOff(HuggingFaceLlama(), {{"attention_multiplier", 1.0, 0.125},
                                              {"final_logit_softcapping", 30.0, 0.0},
                                              {"is_causal", false, true},
                                              {"no_rope_layers", List{1, 0}, List{1, 1}},
                                              {"rope_interleaved", true, false},
                                              {"sliding_window", 128, 8192}});
  ExpectRefusedUnlessOff(HuggingFaceQwen3Moe(true), {{"decoder_sparse_step", 2, 1},
                                                     {"mlp_only_layers", List{0}, List{}},
                                                     {"scoring_func", "sigmoid"s, "softmax"s}});
  const ModelFolder folder;
  folder.Write("generation_config.json", R"({"bad_words_ids": [[3, 4]]})");
  EXPECT_THAT(OpenModel(folder.WriteHuggingFace(HuggingFaceLlama())).status(),
              FailsWith("bad_words_ids"));
}

TEST(ModelSpecTest, ListsUnknownSettingsButNotNotes) {
  TestModel gguf = ReadReference("qwen3moe");
  gguf.metadata.insert({{"qwen3moe.attention.novelty", "on"s},
                        {"tokenizer.ggml.novelty", true},
                        {"general.sampling.mirostat", 2},
                        {"vendor.rotation", 1},
                        {"vendor.quantized_by", "someone"s},
                        {"general.base_model.count", 1},
                        {"quantize.imatrix.entries_count", 384}});
  EXPECT_THAT(Describe(gguf).value().unknown_settings,
              ::testing::ElementsAre("general.sampling.mirostat", "qwen3moe.attention.novelty",
                                     "tokenizer.ggml.novelty", "vendor.rotation"));
  TestModel folder = HuggingFaceQwen3();
  folder.metadata.insert({{"novelty", 2}, {"attention_dropout", 0.1}, {"torch_dtype", "float16"s}});
  EXPECT_THAT(Describe(folder).value().unknown_settings, ::testing::ElementsAre("novelty"));
  for (const char* name : {"llama", "qwen35moe", "qwen4exp", "qwen4exp-unmerged", "deepseek4"}) {
    EXPECT_THAT(OpenModel(ReferencePath(name)).value().unknown_settings, ::testing::IsEmpty());
  }
}

TEST(ModelSpecTest, RefusesAGranite4ThatIsNoPlainTransformer) {
  ExpectRefused(HuggingFaceGranite4(),
                {{"layer_types", std::vector{"mamba"s, "attention"s}, "layer type \"mamba\""},
                 {"position_embedding_type", "nope"s, "position_embedding_type"},
                 {"num_local_experts", 64, "\"num_local_experts\" asks for experts"}});
  for (const char* key : {"layer_types", "position_embedding_type"}) {
    TestModel model = HuggingFaceGranite4();
    model.metadata.erase(key);
    EXPECT_THAT(Describe(model).status(), FailsWith("without "s + key));
  }
}

// Frequencies of 1e6^(-i / 32) make 32 turns in 8192 tokens at i = 8.6, and one at i = 16.6.
TEST(ModelSpecTest, BothFormatsGiveYarnFrequencies) {
  TestModel gguf = ReadReference("qwen3moe");
  gguf.metadata["qwen3moe.rope.freq_base"] = 1e6;
  gguf.metadata["qwen3moe.rope.scaling.type"] = "yarn"s;
  gguf.metadata["qwen3moe.rope.scaling.factor"] = 4.0;
  gguf.metadata["qwen3moe.rope.scaling.original_context_length"] = 8192;
  TestModel folder = HuggingFaceQwen3Moe(false);
  folder.metadata["rope_scaling.rope_theta"] = 1e6;
  folder.metadata["rope_scaling.rope_type"] = "yarn"s;
  folder.metadata["rope_scaling.factor"] = 4.0;
  folder.metadata["rope_scaling.original_max_position_embeddings"] = 8192;
  for (const TestModel& model : {gguf, folder}) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec spec, Describe(model));
    for (const auto& [i, kept] :
         {std::pair(0, 1.0), {8, 1}, {11, 0.75}, {14, 0.5}, {17, 0.25}, {31, 0.25}}) {
      EXPECT_NEAR(spec.rope.frequencies[i] / std::pow(1e6, -i / 32.0), kept, 1e-6) << i;
    }
    EXPECT_NEAR(spec.rope.magnitude, 1.138629, 1e-6);
    EXPECT_EQ(spec.trained_context, 32768);
  }
  // Without truncation the ramp runs from 8.5870 to 16.6145.
  gguf.metadata["qwen3moe.rope.scaling.yarn_truncate"] = false;
  gguf.metadata["qwen3moe.rope.scaling.yarn_attn_factor"] = 0.8782489;
  folder.metadata["rope_scaling.truncate"] = false;
  folder.metadata["rope_scaling.attn_factor"] = 0.8782489;
  for (const TestModel& model : {gguf, folder}) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec spec, Describe(model));
    EXPECT_NEAR(spec.rope.frequencies[11] / std::pow(1e6, -11 / 32.0), 0.774554, 1e-5);
    EXPECT_NEAR(spec.rope.magnitude, 1.138629, 1e-6);
  }
}

// The ramp runs from pair 8.0928 to 17.3980. Rounded to 8 and 18, pair 17 would keep 0.128.
TEST(ModelSpecTest, GptOssDoesNotRoundItsYarnRampEvenWhereNoSettingSaysSo) {
  TestModel older = ReadReference("gpt-oss");
  for (const char* key : {"yarn_truncate", "yarn_beta_fast", "yarn_beta_slow"}) {
    older.metadata.erase("gpt-oss.rope.scaling."s + key);
  }
  ASSERT_OK_AND_ASSIGN(const ModelSpec spec, Describe(older));
  EXPECT_NEAR(spec.rope.frequencies[17] / std::pow(150000, -17 / 32.0), 0.07269, 1e-4);
}

TEST(ModelSpecTest, RefusesAModelWhoseLayersAllSlide) {
  ExpectRefused(ReadReference("gpt-oss"),
                {{"gpt-oss.attention.sliding_window_pattern", 5, "no full-attention layer"}});
  ExpectRefused(ReadReference("gemma4"), {{"gemma4.attention.sliding_window_pattern",
                                           std::vector<int64_t>(3, 1), "no full-attention layer"}});
}

TEST(ModelSpecTest, RefusesTheSmallGemmas) {
  ExpectRefused(ReadReference("gemma4"),
                {{"gemma4.embedding_length_per_layer_input", 256, "per-layer embeddings"},
                 {"gemma4.attention.shared_kv_layers", 1, "share a KV cache"}});
}

TEST(ModelSpecTest, RefusesAScaleThatItWouldNotApply) {
  const auto with_scale = [](const std::string& name, int64_t count) {
    TestModel model = ReadReference("qwen4exp");
    model.tensors[name] = {.shape = {count}, .bytes = std::string(count * sizeof(float), '?')};
    return Describe(model).status();
  };
  for (const char* spare : {"blk.0.ssm_out.input_scale", "blk.3.attn_k.k_scale"}) {
    EXPECT_OK(with_scale(spare, 1));
  }
  for (const std::string name :
       {"token_embd", "blk.0.ffn_gate_inp", "blk.0.hc_attn_up", "blk.0.ssm_norm", "blk.0.attn_q"}) {
    EXPECT_THAT(with_scale(name + ".scale", 1), FailsWith("cannot scale")) << name;
  }
  EXPECT_THAT(with_scale("blk.0.ssm_out.scale", 2), FailsWith("call for [1]"));
  EXPECT_THAT(with_scale("blk.0.ffn_up_exps.scale", 1), FailsWith("has the shape [1]"));
}

TEST(ModelSpecTest, FollowsGlmsExpertGroups) {
  TestModel model = ReadReference("glm4moe");
  model.metadata["glm4moe.expert_group_count"] = 2;
  model.metadata["glm4moe.expert_group_used_count"] = 1;
  const RouterRule rule = Describe(model).value().layers[1].ffn.rule;
  EXPECT_EQ(std::pair(rule.groups, rule.top_groups), std::pair(2, 1));
  ExpectRefused(model, {{"glm4moe.expert_group_count", 3, "expert_group_count is 3"},
                        {"glm4moe.expert_gating_func", 1, "expert_gating_func is 1"}});
}

TEST(ModelSpecTest, NamesTheSettingThatContradictsALaterArchitecture) {
  using List = std::vector<int64_t>;
  ExpectRefused(ReadReference("qwen35moe"),
                {{"qwen35moe.attention.recurrent_layers", List{1, 0, 1, 0},
                  "\"blk.1.attn_qkv.weight\" has the shape"},
                 {"qwen35moe.attention.recurrent_layers", List{1, 0},
                  "recurrent_layers must be a list of at least 4"},
                 {"qwen35moe.nextn_predict_layers", 0, "unknown tensor \"blk.4.nextn."},
                 {"qwen35moe.expert_gating_func", 2, "expert_gating_func is 2"},
                 {"qwen35moe.expert_weights_scale", 2.5, "expert_weights_scale is 2.5"},
                 {"qwen35moe.expert_weights_norm", false, "expert_weights_norm is false"},
                 {"qwen35moe.expert_shared_count", 2, "expert_shared_count is 2"},
                 {"qwen35moe.ssm.inner_size", 256, "ssm.inner_size is 256"},
                 {"qwen35moe.ssm.group_count", 3, "ssm.group_count of 3 does not divide"},
                 {"qwen35moe.ssm.conv_kernel", 3, "\"blk.0.ssm_conv1d.weight\" has the shape"}});
  ExpectRefused(
      ReadReference("qwen4exp"),
      {{"qwen4exp.attention.compress_ratios", List(4), "compress_ratios is 0 for layer 3"},
       {"qwen4exp.attention.indexer.top_k", 25, "top_k is 25"},
       {"qwen4exp.ple.layers", List{2}, "\"blk.2.ple_key.weight\" is missing"},
       {"qwen4exp.ple.head_offsets", List{0, 503, 1012, 2000}, "give head 3 rows"},
       {"qwen4exp.ple.head_vocab_sizes", List{5, 0, 5, 5}, "give head 1 rows"},
       {"qwen4exp.ple.eos_token_id", 512, "eos_token_id is 512"},
       {"qwen4exp.hyper_connection.count", 5, "count is 5, but Yoke supports 2 to 4"}});
  ExpectRefused(
      ReadReference("deepseek4"),
      {{"deepseek4.attention.compress_ratios", List{0, 4, 0, 4},
        "unknown tensor \"blk.2.attn_compressor_"},
       {"deepseek4.attention.compress_ratios", List{0, 4}, "compress_ratios must be a list"},
       {"deepseek4.hash_layer_count", 1, "\"blk.1.exp_probs_b.bias\" is missing"},
       {"deepseek4.embedding_length_out", 512, "embedding_length_out is 512"},
       {"deepseek4.expert_gating_func", 2, "expert_gating_func is 2"},
       {"deepseek4.expert_shared_feed_forward_length", 4096, "forward_length is 4096"},
       {"deepseek4.attention.output_group_count", 3, "does not divide the 8 heads"}});
  ExpectRefused(
      ReadReference("glm5-next"),
      {{"glm5-next.attention.head_count_kv", List(4), "leaves the model no attention layer"},
       {"glm5-next.attention.head_count_kv", List{0, 2, 0, 1}, "head_count_kv is 2"},
       {"glm5-next.attention.indexer.types", List{1, 0, 1}, "gives layer 1 no indexer"},
       {"glm5-next.attention.indexer.kpool_select_tail", false, "kpool_select_tail is false"},
       {"glm5-next.attention.indexer.top_k", 25, "top_k is 25"},
       {"glm5-next.kda.gate_lower_bound", 1.0, "a decay cannot be positive"},
       {"glm5-next.rope.dimension_count", 64, "dimension_count is 64"}});
  ExpectRefused(
      ReadReference("deepseek41"),
      {{"deepseek41.attention.kv_source_layers", List{1}, "do not fit layer 4"},
       {"deepseek41.attention.kv_source_layers", List{4, 1}, "in ascending order"},
       {"deepseek41.attention.indexer.source_layers", List{3, 4, 6}, "do not fit layer 1"},
       {"deepseek41.attention.indexer.candidate_source_layer", 5, "a layer with an indexer"},
       {"deepseek41.attention.indexer.candidate_top_k_blocks", 2, "fewer entries than it must"},
       {"deepseek41.engram.token_map", List{0}, "must give each of the 512 tokens an id"},
       {"deepseek41.ple.layers", List{1, 7}, "some of the 7 layers"}});
}

// As published files have them.
TEST(ModelSpecTest, AcceptsTheSpellingsOfOlderAndNewerConverters) {
  TestModel older = ReadReference("qwen35moe");
  older.metadata.erase("qwen35moe.attention.recurrent_layers");
  older.tensors.at("blk.0.ffn_gate_inp_shexp.weight").shape = {64};
  std::erase_if(older.tensors,
                [](const auto& tensor) { return tensor.first.starts_with("blk.4."); });
  TestModel announcing = ReadReference("deepseek4");
  announcing.metadata["deepseek4.nextn_predict_layers"] = 1;
  announcing.metadata["deepseek4.swiglu_clamp_exp"] = 1.5;
  announcing.metadata.erase("deepseek4.swiglu_clamp_shexp");
  announcing.tensors.at("blk.0.attn_output_a.weight").shape = {4, 32, 256};
  TestModel shaped = ReadReference("qwen4exp");
  shaped.metadata["qwen4exp.ple.image_token_id"] = 7;
  shaped.tensors.at("output_hc_norm.weight").shape = {4, 64};
  for (const TestModel& model : {older, announcing, shaped}) {
    ASSERT_OK_AND_ASSIGN(const ModelSpec spec, Describe(model));
    EXPECT_EQ(spec.layers.size(), 4);
  }
}

TEST(ModelSpecTest, AnAnnouncedHeadDoesNotHideALostLayer) {
  TestModel model = ReadReference("deepseek4");
  model.metadata["deepseek4.nextn_predict_layers"] = 1;
  model.tensors.erase("blk.3.ffn_gate_inp.weight");
  EXPECT_THAT(Describe(model).status(), FailsWith("\"blk.3.ffn_gate_inp.weight\" is missing"));
  std::erase_if(model.tensors,
                [](const auto& tensor) { return tensor.first.starts_with("blk.3."); });
  EXPECT_THAT(Describe(model).status(), FailsWith("describes layer 3, but its tensors are"));
}

TEST(ModelSpecTest, NamesAStrayTensorInADraftingBlockAndABadRoutingTable) {
  TestModel stray = ReadReference("qwen35moe");
  stray.tensors["blk.4.nextn.extra.weight"] = stray.tensors.at("output_norm.weight");
  EXPECT_THAT(Describe(stray).status(), FailsWith("unknown tensor \"blk.4.nextn.extra.weight\""));

  TestModel routed = ReadReference("deepseek4");
  TestTensor& table = routed.tensors.at("blk.1.ffn_gate_tid2eid.weight");
  table.bytes[40] = 16;
  EXPECT_THAT(Describe(routed).status(), FailsWith("tid2eid.weight\" holds 16, outside 0 to 15"));
  table.holds_integers = false;
  EXPECT_THAT(Describe(routed).status(), FailsWith("tid2eid.weight\" must hold integers"));
}

TEST(ModelSpecTest, NamesTheTensorThatItCannotUse) {
  TestModel biased = ReadReference("llama");
  biased.tensors["blk.0.ffn_down.bias"] = biased.tensors.at("output_norm.weight");
  EXPECT_THAT(Describe(biased).status(),
              FailsWith("\"blk.0.ffn_down.bias\" for the architecture llama: biases"));

  TestModel quantised_norm = ReadReference("llama");
  quantised_norm.tensors.at("output_norm.weight").type = WeightType::kQ8_0;
  EXPECT_THAT(Describe(quantised_norm).status(), FailsWith("\"output_norm.weight\" is Q8_0"));

  TestModel mixed = HuggingFaceQwen3Moe(false);
  mixed.tensors.at("model.layers.1.mlp.experts.5.up_proj.weight").type = WeightType::kBF16;
  EXPECT_THAT(Describe(mixed).status(), FailsWith("model.layers.1.mlp.experts.5.* differ in type"));
}

TEST(TensorViewTest, ReadsHalvesOfEveryKind) {
  const uint16_t halves[] = {0x3C00, 0xC100, 0x0001, 0x7BFF, 0xFC00};
  EXPECT_THAT(ReadFloats({reinterpret_cast<const std::byte*>(halves), 0, WeightType::kF16, 1, 5}),
              ::testing::ElementsAre(1, -2.5, 0x1p-24, 65504, -INFINITY));
}

class SharesTest : public ::testing::Test {
 protected:
  absl::Status LayOut() const { return LayOutRank(model_, plan_, 0).status(); }
  v1::LayerShare& share() { return *plan_.mutable_ranks(0)->mutable_layers(1); }

  ModelSpec model_ = OpenModel(ReferencePath("qwen3moe")).value();
  v1::Plan plan_ = DividedPlan(model_, {1, 1});
};

TEST_F(SharesTest, CutsFollowTheBlocksOfTheMatricesThatReadThem) {
  EXPECT_EQ(LegalCuts(model_.layers[0]).heads, 1);
  EXPECT_EQ(LegalCuts(model_.layers[0]).expert_columns, 32);
  TestModel quantised = ReadReference("qwen3moe");
  quantised.tensors.at("blk.1.attn_output.weight").type = WeightType::kQ4_K;
  quantised.tensors.at("blk.1.ffn_down_exps.weight").type = WeightType::kQ2_0;
  ASSERT_OK_AND_ASSIGN(const ModelSpec model, Describe(quantised));
  EXPECT_EQ(LegalCuts(model.layers[1]).heads, 4);
  EXPECT_EQ(LegalCuts(model.layers[1]).expert_columns, 64);
}

TEST_F(SharesTest, HeadsBringTheirKvHeads) {
  share().mutable_heads()->set_begin(3);
  share().mutable_heads()->set_end(5);
  ASSERT_OK_AND_ASSIGN(const RankLayout layout, LayOutRank(model_, plan_, 0));
  const auto& attention = std::get<op::Attention>(layout.forward.OpsOf(3)[1]);
  EXPECT_EQ(std::tuple(attention.queries.count, attention.keys.count, attention.first_in_group),
            std::tuple(2, 2, 1));
}

TEST_F(SharesTest, CountsTheBytesOfAShare) {
  ASSERT_OK_AND_ASSIGN(const RankLayout layout, LayOutRank(model_, plan_, 1));
  constexpr int kNorm = 128 * 4;
  constexpr int kAttention = kNorm + (4 + 2 + 2 + 4) * 64 * 128 * 2 + 2 * 64 * 4;
  constexpr int kExperts = kNorm + 8 * 128 * 4 + int{kAlignmentBytes} + 8 * 3 * 32 * 128 * 2;
  constexpr int kTensors = 2 * 256 * 128 * 2 + kNorm + 2 * kAttention + 2 * kExperts;
  EXPECT_EQ(layout.weights.bytes, kTensors + kAlignmentBytes);
  EXPECT_EQ(layout.page_bytes, 2 * 2 * 2 * kPageTokens * 64 * 2);
  EXPECT_EQ(std::tuple(layout.limits.heads, layout.limits.expert_width), std::tuple(4, 32));
}

TEST_F(SharesTest, RefusesIllegalRanges) {
  share().mutable_expert_columns()->set_end(48);
  EXPECT_THAT(
      LayOut(),
      FailsWith("layer 1 of the plan, expert columns 0 to 48 are not cut at multiples of 32"));
  share().mutable_heads()->set_end(9);
  EXPECT_THAT(LayOut(), FailsWith("heads 0 to 9 do not lie within 0 to 8"));
  plan_.set_step_rows(1);
  EXPECT_THAT(LayOut(), FailsWith("parallel <= step_rows"));
}

TEST_F(SharesTest, EveryWeightNeedsOneOwner) {
  EXPECT_OK(CheckCoverage(model_, plan_));
  share().mutable_experts()->set_end(7);
  EXPECT_THAT(CheckCoverage(model_, plan_),
              FailsWith("0 to 32 of the 64 columns of expert 7 of layer 1 to no rank"));
  share().mutable_heads()->set_end(5);
  EXPECT_THAT(CheckCoverage(model_, plan_),
              FailsWith("4 to 5 of the 8 heads of layer 1 to a rank too many"));
}

}  // namespace
}  // namespace yoke::testing
