// Times the prompts and the decode steps of one rank's shard of a `tensor` split, alone on one
// device:
//
//   shard_bench MODEL RANKS RANK [gpu|cpu] [PROMPT_TOKENS] [STREAMS] [STEP_ROWS]
//
// Decoding is timed with 1, 2, 4 and so on up to STREAMS streams. Exchanges are left out, so the
// time is a lower bound for the real split, and the tokens are meaningless.
#include <algorithm>
#include <cstdio>
#include <string>

#include "absl/strings/numbers.h"
#include "common/base/affinity.h"
#include "common/files/errors.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/bench/timed_steps.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace yoke {
namespace {

struct Options {
  std::string model;
  int ranks = 1;
  int rank = 0;
  bool on_gpu = true;
  BenchLoad load;
};

absl::StatusOr<Options> ParseOptions(std::span<char*> words) {
  Options options;
  const std::string device = words.size() > 3 ? words[3] : "gpu";
  if (words.size() < 3 || !absl::SimpleAtoi(words[1], &options.ranks) ||
      !absl::SimpleAtoi(words[2], &options.rank) || (device != "gpu" && device != "cpu") ||
      !options.load.Parse(words.subspan(std::min<size_t>(words.size(), 4))) || options.rank < 0 ||
      options.rank >= options.ranks) {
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
  ASSIGN_OR_RETURN(v1::Plan plan,
                   PlanStreams(model, "tensor", options.ranks, options.on_gpu, options.load));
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

absl::Status Bench(std::span<char*> words) {
  ASSIGN_OR_RETURN(const Options options, ParseOptions(words));
  ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(options.model));
  ASSIGN_OR_RETURN(const v1::Plan plan, PlanShard(model, options));
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, OpenDevice(options.on_gpu));
  ASSIGN_OR_RETURN(const std::unique_ptr<StepRunner> runner,
                   StartRank(model, plan, 0, std::move(backend),
                             options.ranks > 1 ? std::make_unique<NoExchanges>() : nullptr, nullptr,
                             {.cpus = AllowedCpus()}));
  ASSIGN_OR_RETURN(const std::string report, TimeStreams(*runner, plan, options.load));
  std::printf("rank %d of %d %s", options.rank, options.ranks, report.c_str());
  return absl::OkStatus();
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  const absl::Status status = yoke::Bench({argv + 1, argv + argc});
  if (!status.ok()) std::fprintf(stderr, "shard_bench: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
