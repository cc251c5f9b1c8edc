#include "tests/bench/timed_steps.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "common/model/sharding.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

constexpr size_t kStepsAhead = 3;
constexpr int kRounds = 5;
constexpr int kRoundSteps = 64;

void AddChunk(internal::Step& step, int slot, int position, int rows, int outputs) {
  internal::Chunk& chunk = *step.add_chunks();
  chunk.set_slot(slot);
  chunk.set_position(position);
  chunk.set_rows(rows);
  chunk.set_outputs(outputs);
}

// The prompt's tokens lie in the first rank's part of the embedding. Sampling is as in measure.py.
internal::Step AdmissionStep(const v1::Plan& plan, int slot, int tokens) {
  constexpr int64_t kStride = 7919;
  constexpr int kTopK = 40;
  const v1::Range& own = EmbeddingRows(plan.ranks(0));
  internal::Step step;
  internal::Admission& admission = *step.add_admissions();
  admission.set_slot(slot);
  for (int i = 0; i < tokens; ++i) {
    const int64_t offset = (slot * tokens + i) * kStride % std::max(own.end() - own.begin(), 1);
    admission.add_tokens(own.begin() + static_cast<int>(offset));
  }
  admission.set_prompt_length(tokens);
  internal::SamplingParams& sampling = *admission.mutable_sampling();
  sampling.set_repetition_penalty(1);
  sampling.set_temperature(1);
  sampling.set_top_k(kTopK);
  sampling.set_top_p(1);
  sampling.set_seed(slot);
  internal::PageGrant& grant = *step.add_grants();
  grant.set_slot(slot);
  const int pages = plan.kv_pages() / plan.parallel();
  for (int page = 0; page < pages; ++page) grant.add_pages(slot * pages + page);
  return step;
}

absl::StatusOr<double> SecondsFor(StepRunner& runner, const std::vector<internal::Step>& steps) {
  const auto start = std::chrono::steady_clock::now();
  for (size_t sent = 0, reported = 0; reported < steps.size(); ++reported) {
    for (; sent < std::min(reported + kStepsAhead, steps.size()); ++sent) {
      RETURN_IF_ERROR(runner.Submit(steps[sent]));
    }
    RETURN_IF_ERROR(runner.NextReport().status());
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

std::vector<internal::Step> PromptSteps(const v1::Plan& plan, int slot, int tokens) {
  std::vector<internal::Step> steps = {AdmissionStep(plan, slot, tokens)};
  for (int position = 0; position < tokens; position += plan.step_rows()) {
    const int rows = std::min(plan.step_rows(), tokens - position);
    AddChunk(steps.emplace_back(), slot, position, rows, position + rows == tokens ? 1 : 0);
  }
  return steps;
}

// Advances each slot's position.
std::vector<internal::Step> DecodeSteps(std::span<int> positions) {
  std::vector<internal::Step> steps(kRoundSteps);
  for (internal::Step& step : steps) {
    for (int slot = 0; int& position : positions) AddChunk(step, slot++, position++, 1, 1);
  }
  return steps;
}

}  // namespace

bool BenchLoad::Parse(std::span<char*> words) {
  const std::array fields = {&prompt_tokens, &streams, &step_rows};
  for (size_t i = 0; i < words.size(); ++i) {
    if (i == fields.size() || !absl::SimpleAtoi(words[i], fields[i]) || *fields[i] < 1)
      return false;
  }
  return true;
}

absl::StatusOr<v1::Plan> PlanStreams(const ModelSpec& model, std::string_view split, int ranks,
                                     bool on_gpu, const BenchLoad& load) {
  v1::Plan plan;
  plan.set_context(load.prompt_tokens + kRounds * kRoundSteps * load.streams);
  plan.set_parallel(load.streams);
  plan.set_step_rows(load.step_rows);
  plan.set_kv_pages(load.streams * DivideUp(plan.context(), kPageTokens));
  for (int rank = 0; rank < ranks; ++rank) {
    v1::RankPlan& each = *plan.add_ranks();
    each.set_gpu(on_gpu ? 0 : -1);
    each.set_cpus(FormatCpuList(AllowedCpus()));
  }
  RETURN_IF_ERROR(SplitModel(model, split, std::vector<double>(ranks, 1), plan));
  return plan;
}

absl::StatusOr<std::string> TimeStreams(StepRunner& runner, const v1::Plan& plan,
                                        const BenchLoad& load) {
  double prompt_seconds = 0;
  for (int slot = 0; slot < load.streams; ++slot) {
    ASSIGN_OR_RETURN(prompt_seconds,
                     SecondsFor(runner, PromptSteps(plan, slot, load.prompt_tokens)));
  }
  std::string report = absl::StrFormat("after %d tokens\nthe last prompt: %.3f ms\n",
                                       load.prompt_tokens, 1e3 * prompt_seconds);
  std::vector<int> positions(load.streams, load.prompt_tokens);
  for (int streams = 1; streams <= load.streams; streams *= 2) {
    std::vector<double> rounds(kRounds);
    for (double& seconds : rounds) {
      ASSIGN_OR_RETURN(seconds,
                       SecondsFor(runner, DecodeSteps(std::span(positions).first(streams))));
    }
    std::ranges::sort(rounds);
    constexpr double kScale = 1e3 / kRoundSteps;
    absl::StrAppendFormat(&report, "%d at once: measured %.3f ms a step (%.3f to %.3f)\n", streams,
                          kScale * rounds[kRounds / 2], kScale * rounds.front(),
                          kScale * rounds.back());
  }
  return report;
}

}  // namespace yoke
