// The scheduler fails a request whose logits are not finite. So a NaN must always reach them, and
// must not outlive its request.
#include <cmath>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "tests/common/models/test_model.h"
#include "tests/common/models/test_plan.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/cuda_card.h"
#include "tests/worker/scores.h"

namespace yoke::testing {
namespace {

constexpr int kTokens = 150;  // Enough for the indexers to choose.
constexpr char kNanByte = '\xFF';

struct Device {
  const char* name;
  bool is_cuda = false;
  bool kv_int8 = false;
};

const Device kDevices[] = {
    {"Cpu"},
#ifdef YOKE_CUDA
    {"Cuda", true},
    {"CudaInt8", true, true},
#endif
};

class CorruptWeightsTest : public ::testing::TestWithParam<std::tuple<std::string, Device>> {
 protected:
  void SetUp() override {
    if (!device_.is_cuda) return;
    SKIP_WITHOUT_CARD();
    make_backend_ = OneCudaCard;
  }

  // The outputs of a slot that takes the prompts in turn, each as a chunk and three decode steps.
  absl::StatusOr<Outputs> Run(const TestModel& weights,
                              const std::vector<std::vector<int>>& prompts) const {
    ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(folder_.WriteGguf(weights)));
    v1::Plan plan = DividedPlan(model, {1});
    plan.set_kv_int8(device_.kv_int8);
    if (device_.is_cuda) plan.mutable_ranks(0)->set_gpu(0);
    Script script(plan);
    for (const std::vector<int>& prompt : prompts) {
      script.Step().Admit(0, prompt).Chunk(0, static_cast<int>(prompt.size()) - 3, 1);
      for (int i = 0; i < 3; ++i) script.Step().Chunk(0, 1, 1);
    }
    ASSIGN_OR_RETURN(const std::vector<Outputs> slots,
                     RunScript(model, plan, script, make_backend_));
    return slots[0];
  }

  static std::vector<int> Prompt(int tokens) {
    std::vector<int> prompt(tokens);
    for (int i = 0; i < tokens; ++i) prompt[i] = 10 + i * 7 % 190;
    return prompt;
  }

  const TestModel model_ = ReadReference(std::get<0>(GetParam()));
  const Device device_ = std::get<1>(GetParam());
  const ModelFolder folder_;
  MakeBackend make_backend_ = OneCpuThread;
};

TEST_P(CorruptWeightsTest, ANanInAnyKindOfTensorIsRefusedOrReachesTheLogits) {
  std::set<std::string> kinds;
  for (const auto& [name, tensor] : model_.tensors) {
    const std::string kind = name.starts_with("blk.") ? name.substr(name.find('.', 4)) : name;
    const bool is_unused = absl::StrContains(name, "nextn") || name.ends_with("_vl.bias");
    if (tensor.holds_integers || is_unused || !kinds.insert(kind).second) continue;
    TestModel corrupt = model_;
    std::string& bytes = corrupt.tensors[name].bytes;
    const bool is_read_in_part =
        absl::StrContains(name, "_exps") || absl::StrContains(name, "embd");
    std::fill_n(bytes.begin(),
                is_read_in_part
                    ? std::ssize(bytes)
                    : WeightBytes(tensor.type, IsFloat(tensor.type) ? 1 : CutWeights(tensor.type)),
                kNanByte);
    const absl::StatusOr<Outputs> outputs = Run(corrupt, {Prompt(kTokens)});
    if (absl::IsInvalidArgument(outputs.status())) continue;
    ASSERT_OK(outputs.status());
    EXPECT_FALSE(std::isfinite(outputs->back().logprob())) << name;
  }
}

TEST_P(CorruptWeightsTest, ANanLeavesNothingInThePagesOrTheStateThatTheNextRequestGets) {
  TestModel corrupt = model_;
  TestTensor& embedding = corrupt.tensors["token_embd.weight"];
  if (!corrupt.tensors.contains("output.weight")) corrupt.tensors["output.weight"] = embedding;
  std::fill_n(embedding.bytes.begin(), WeightBytes(embedding.type, embedding.shape.back()),
              kNanByte);
  std::vector<int> spoiled = Prompt(kTokens);
  spoiled[20] = 0;
  const std::vector<int> clean = Prompt(70);
  ASSERT_OK_AND_ASSIGN(const Outputs after, Run(corrupt, {spoiled, clean}));
  ASSERT_OK_AND_ASSIGN(const Outputs alone, Run(corrupt, {clean}));
  const auto second = after.begin() + std::ssize(alone);
  for (auto output = after.begin(); output != second; ++output) {
    EXPECT_FALSE(std::isfinite(output->logprob()));
  }
  EXPECT_TRUE(std::isfinite(alone.back().logprob()));
  ExpectBitEqual({second, after.end()}, alone);
}

INSTANTIATE_TEST_SUITE_P(Families, CorruptWeightsTest,
                         ::testing::Combine(::testing::Values("qwen3moe", "qwen4exp", "deepseek4",
                                                              "glm4moe", "gpt-oss", "gemma4",
                                                              "glm5-next", "deepseek41"),
                                            ::testing::ValuesIn(kDevices)),
                         [](const auto& test) {
                           return absl::StrReplaceAll(std::get<0>(test.param), {{"-", "_"}}) + "_" +
                                  std::get<1>(test.param).name;
                         });

}  // namespace
}  // namespace yoke::testing
