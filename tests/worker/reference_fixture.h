// Runs a model on given ranks, and compares it with the values in tests/data/reference.
#pragma once

#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>

#include "coordinator/plan/splits.h"
#include "tests/common/models/test_plan.h"
#include "tests/common/models/variants.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/cuda_card.h"
#include "tests/worker/scores.h"
#include "tests/worker/tiered_plan.h"

namespace yoke::testing::reference {

inline constexpr int kTokens = 200;

struct Expected {
  bool quantised = false;
  std::vector<int> tokens;
  std::vector<std::vector<std::pair<int, double>>> top;
  std::vector<double> next_logprob;
  std::vector<int> prompt, greedy;
  std::vector<double> margins;  // Of each greedy token over the second best.
};

inline Expected ReadExpected(const std::string& name) {
  const auto json = nlohmann::json::parse(std::ifstream("tests/data/reference/" + name + ".json"));
  return {name.ends_with("quant") || name == "deepseek4" || name == "gpt-oss",
          json["tokens"],
          json["top"],
          json["next_logprob"],
          json["greedy"]["prompt"],
          json["greedy"]["tokens"],
          json["greedy"]["margins"]};
}

inline void ExpectScores(const Outputs& outputs, const Expected& expected) {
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

// Scores `tokens` in `slot`, taking chunks of the given sizes in turn.
inline void Score(Script& script, int slot, const std::vector<int>& tokens,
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

class ReferenceTest : public ::testing::TestWithParam<std::tuple<std::string, Ranks>> {
 protected:
  void SetUp() override {
    if (ranks_.split != nullptr) {
      ASSERT_OK(
          SplitModel(model_, ranks_.split, {ranks_.weights.begin(), ranks_.weights.end()}, plan_));
    }
    if (ranks_.cuda) {
      SKIP_WITHOUT_CARD();
      make_backend_ = OneCudaCard;
      plan_.mutable_ranks(0)->set_gpu(0);
    }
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

inline std::string NameOf(const ::testing::TestParamInfo<ReferenceTest::ParamType>& test) {
  std::string name = std::get<0>(test.param) + "_" + std::get<1>(test.param).name;
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace yoke::testing::reference
