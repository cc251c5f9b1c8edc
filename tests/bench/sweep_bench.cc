// Times the prompts and the decode steps of one rank's shard of a `tensor` split, alone on one
// device:
//
//   shard_bench MODEL RANKS RANK [gpu|cpu] [PROMPT_TOKENS] [STREAMS] [STEP_ROWS]
//
// Decoding is timed with 1, 2, 4 and so on up to STREAMS streams. Exchanges are left out, so the
// time is a lower bound for the real split, and the tokens are meaningless.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "coordinator/plan/splits.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/step_runner.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace yoke {
namespace cuda { void DumpTrace(); }
namespace {

constexpr size_t kStepsAhead = 3;
constexpr int kRounds = 5;
constexpr int kRoundSteps = 64;

struct Options {
  std::string model;
  int ranks = 1;
  int rank = 0;
  bool on_gpu = true;
  int prompt_tokens = 128;
  int streams = 1;
  int step_rows = 512;
};

class NoExchanges final : public Collectives {
 public:
  void Run(const Exchange& /*exchange*/, void* /*data*/, int64_t /*bytes*/) override {}
  void GatherColumns(int /*to*/, int /*rows*/, Rows /*matrix*/,
                     std::span<const Interval> /*all*/) override {}
  absl::Status status() override { return absl::OkStatus(); }
  void Abort() override {}
};

absl::StatusOr<Options> ParseOptions(std::span<char*> words) {
  Options options;
  const std::string device = words.size() > 3 ? words[3] : "gpu";
  if (words.size() < 3 || words.size() > 7 || !absl::SimpleAtoi(words[1], &options.ranks) ||
      !absl::SimpleAtoi(words[2], &options.rank) || (device != "gpu" && device != "cpu") ||
      (words.size() > 4 && !absl::SimpleAtoi(words[4], &options.prompt_tokens)) ||
      (words.size() > 5 && !absl::SimpleAtoi(words[5], &options.streams)) ||
      (words.size() > 6 && !absl::SimpleAtoi(words[6], &options.step_rows)) || options.rank < 0 ||
      options.rank >= options.ranks ||
      std::min({options.prompt_tokens, options.streams, options.step_rows}) < 1) {
    return Invalid(
        "usage: shard_bench MODEL RANKS RANK [gpu|cpu] [PROMPT_TOKENS] [STREAMS] [STEP_ROWS]");
  }
  options.model = words[0];
  options.on_gpu = device == "gpu";
  return options;
}

// The timed shard becomes rank 0, which keeps the residual and samples. Any other rank would soon
// hold only zeros, and route every token to the same experts.
absl::StatusOr<v1::Plan> PlanShard(const ModelSpec& model, const Options& options) {
  v1::Plan plan;
  plan.set_context(options.prompt_tokens + kRounds * kRoundSteps * options.streams);
  plan.set_parallel(options.streams);
  plan.set_step_rows(options.step_rows);
  plan.set_kv_pages(options.streams * DivideUp(plan.context(), kPageTokens));
  for (int rank = 0; rank < options.ranks; ++rank) {
    v1::RankPlan& each = *plan.add_ranks();
    each.set_gpu(options.on_gpu ? 0 : -1);
    each.set_cpus(FormatCpuList(AllowedCpus()));
  }
  RETURN_IF_ERROR(SplitModel(model, "tensor", std::vector<double>(options.ranks, 1), plan));
  plan.mutable_ranks()->SwapElements(0, options.rank);
  return plan;
}

absl::StatusOr<std::unique_ptr<Backend>> OpenDevice(bool on_gpu) {
  if (!on_gpu) return MakeCpuBackend(AllowedCpus());
#ifdef YOKE_CUDA
  return MakeCudaBackend("");
#else
  return absl::FailedPreconditionError("shard_bench was built without CUDA");
#endif
}

void AddChunk(internal::Step& step, int slot, int position, int rows, int outputs) {
  internal::Chunk& chunk = *step.add_chunks();
  chunk.set_slot(slot);
  chunk.set_position(position);
  chunk.set_rows(rows);
  chunk.set_outputs(outputs);
}

// The prompt's tokens lie in the rank's part of the embedding. Sampling is as in measure.py.
internal::Step AdmissionStep(const v1::Plan& plan, int slot, int tokens) {
  constexpr int64_t kStride = 7919;
  constexpr int kTopK = 40;
  const v1::Range& own = plan.ranks(0).vocabulary();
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

absl::Status Bench(std::span<char*> words) {
  ASSIGN_OR_RETURN(const Options options, ParseOptions(words));
  ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(options.model));
  ASSIGN_OR_RETURN(const v1::Plan plan, PlanShard(model, options));
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenDevice(options.on_gpu));
  ASSIGN_OR_RETURN(
      const std::unique_ptr<StepRunner> runner,
      StartRank(model, plan, 0, std::move(backend),
                options.ranks > 1 ? std::make_unique<NoExchanges>() : nullptr, nullptr));
  int variant = 0;
  for (const absl::string_view set : absl::StrSplit(getenv("SWEEP") ? getenv("SWEEP") : "", ' ')) {
    std::vector<std::string> names;
    for (const absl::string_view one : absl::StrSplit(set, ',', absl::SkipEmpty())) {
      const std::pair<std::string, std::string> kv = absl::StrSplit(one, '=');
      setenv(kv.first.c_str(), kv.second.c_str(), 1); names.push_back(kv.first);
    }
    setenv("VARIANT", std::to_string(variant++).c_str(), 1);
    for (int slot = 0; slot < options.streams; ++slot) RETURN_IF_ERROR(SecondsFor(*runner, PromptSteps(plan, slot, options.prompt_tokens)).status());
    setenv("DECODING", "1", 1); names.push_back("DECODING");
    std::vector<int> positions(options.streams, options.prompt_tokens);
    std::printf("%-34s", std::string(set).c_str());
    for (int streams = 1; streams <= options.streams; streams *= 4) {
      double best = 1e9;
      for (int i = 0; i < (getenv("SWEEP") ? 2 : 4); ++i) { ASSIGN_OR_RETURN(double t, SecondsFor(*runner, DecodeSteps(std::span(positions).first(streams)))); best = std::min(best, t); }
      std::printf(" %d: %.1f us", streams, best * 1e6 / kRoundSteps);
    }
    std::printf("\n");
    if (getenv("TRACE")) cuda::DumpTrace();
    for (auto& n : names) unsetenv(n.c_str());
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  const absl::Status status = yoke::Bench({argv + 1, argv + argc});
  if (!status.ok()) std::fprintf(stderr, "shard_bench: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
