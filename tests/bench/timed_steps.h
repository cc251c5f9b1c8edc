// Runs and times prompts and decode steps on a rank, without a coordinator.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "worker/step_runner.h"

namespace yoke {

// Leaves out all exchanges, so a time is a lower bound, and the tokens are meaningless.
class NoExchanges final : public Collectives {
 public:
  void Run(const Exchange& /*exchange*/, void* /*data*/, int64_t /*bytes*/) override {}
  void GatherColumns(int /*to*/, int /*rows*/, Rows /*matrix*/,
                     std::span<const Interval> /*all*/) override {}
  absl::Status status() override { return absl::OkStatus(); }
  void Abort() override {}
};

struct BenchLoad {
  int prompt_tokens = 128;
  int streams = 1;
  int step_rows = 512;

  // Takes up to three positive numbers, in the order of the fields.
  bool Parse(std::span<char*> words);
};

absl::StatusOr<v1::Plan> PlanStreams(const ModelSpec& model, std::string_view split, int ranks,
                                     bool on_gpu, const BenchLoad& load);

// Runs each stream's prompt, and then decodes 1, 2, 4 and so on of the streams at once. Every rank
// that runs calls it. Returns lines of text.
absl::StatusOr<std::string> TimeStreams(StepRunner& runner, const v1::Plan& plan,
                                        const BenchLoad& load);

}  // namespace yoke
