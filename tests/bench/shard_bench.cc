// Times the decode steps of one rank's shard of a `tensor` split, alone on one device:
//
//   shard_bench MODEL RANKS RANK [gpu|cpu] [PROMPT_TOKENS]
//
// Exchanges are left out, so the time is a lower bound for the real split, and the tokens are
// meaningless.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

#include "absl/strings/numbers.h"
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
namespace {

constexpr int kStepRows = 512;
constexpr int kStepsAhead = 3;
constexpr int kRounds = 5;
constexpr int kRoundSteps = 64;

struct Options {
  std::string model;
  int ranks = 1;
  int rank = 0;
  bool on_gpu = true;
  int prompt_tokens = 128;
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
  if (words.size() < 3 || words.size() > 5 || !absl::SimpleAtoi(words[1], &options.ranks) ||
      !absl::SimpleAtoi(words[2], &options.rank) || (device != "gpu" && device != "cpu") ||
      (words.size() > 4 && !absl::SimpleAtoi(words[4], &options.prompt_tokens)) ||
      options.rank < 0 || options.rank >= options.ranks || options.prompt_tokens < 1) {
    return Invalid("usage: shard_bench MODEL RANKS RANK [gpu|cpu] [PROMPT_TOKENS]");
  }
  options.model = words[0];
  options.on_gpu = device == "gpu";
  return options;
}

// The timed shard becomes rank 0, which keeps the residual and samples. Any other rank would soon
// hold only zeros, and route every token to the same experts.
absl::StatusOr<v1::Plan> PlanShard(const ModelSpec& model, const Options& options) {
  v1::Plan plan;
  plan.set_context(options.prompt_tokens + kRounds * kRoundSteps);
  plan.set_parallel(1);
  plan.set_step_rows(kStepRows);
  plan.set_kv_pages(DivideUp(plan.context(), kPageTokens));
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

internal::Step ChunkStep(int position, int rows, int outputs) {
  internal::Step step;
  internal::Chunk& chunk = *step.add_chunks();
  chunk.set_position(position);
  chunk.set_rows(rows);
  chunk.set_outputs(outputs);
  return step;
}

// The prompt's tokens lie in the rank's part of the embedding.
internal::Step AdmissionStep(const v1::Plan& plan, int tokens) {
  constexpr int64_t kStride = 7919;
  const v1::Range& own = plan.ranks(0).vocabulary();
  internal::Step step;
  internal::Admission& admission = *step.add_admissions();
  for (int i = 0; i < tokens; ++i) {
    const int64_t offset = i * kStride % std::max(own.end() - own.begin(), 1);
    admission.add_tokens(own.begin() + static_cast<int>(offset));
  }
  admission.set_prompt_length(tokens);
  admission.mutable_sampling()->set_repetition_penalty(1);
  admission.mutable_sampling()->set_top_p(1);
  internal::PageGrant& grant = *step.add_grants();
  for (int page = 0; page < plan.kv_pages(); ++page) grant.add_pages(page);
  return step;
}

absl::Status RunPrompt(StepRunner& runner, const v1::Plan& plan, int tokens) {
  RETURN_IF_ERROR(runner.Submit(AdmissionStep(plan, tokens)));
  for (int position = 0; position < tokens; position += kStepRows) {
    const int rows = std::min(kStepRows, tokens - position);
    RETURN_IF_ERROR(runner.Submit(ChunkStep(position, rows, position + rows == tokens ? 1 : 0)));
    RETURN_IF_ERROR(runner.NextReport().status());
  }
  return runner.NextReport().status();
}

absl::StatusOr<double> SecondsPerStep(StepRunner& runner, int position) {
  const auto start = std::chrono::steady_clock::now();
  for (int sent = 0, reported = 0; reported < kRoundSteps; ++reported) {
    for (; sent < std::min(reported + kStepsAhead, kRoundSteps); ++sent) {
      RETURN_IF_ERROR(runner.Submit(ChunkStep(position + sent, 1, 1)));
    }
    RETURN_IF_ERROR(runner.NextReport().status());
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  return time.count() / kRoundSteps;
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
  RETURN_IF_ERROR(RunPrompt(*runner, plan, options.prompt_tokens));
  std::vector<double> rounds(kRounds);
  for (int round = 0; round < kRounds; ++round) {
    ASSIGN_OR_RETURN(rounds[round],
                     SecondsPerStep(*runner, options.prompt_tokens + round * kRoundSteps));
  }
  std::ranges::sort(rounds);
  std::printf("rank %d of %d after %d tokens: measured %.3f ms a step (%.3f to %.3f)\n",
              options.rank, options.ranks, options.prompt_tokens, 1e3 * rounds[kRounds / 2],
              1e3 * rounds.front(), 1e3 * rounds.back());
  return absl::OkStatus();
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  const absl::Status status = yoke::Bench({argv + 1, argv + argc});
  if (!status.ok()) std::fprintf(stderr, "shard_bench: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
