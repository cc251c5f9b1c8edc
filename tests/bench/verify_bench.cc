// Times drafting with the head and verify batches of each size, for make_model.py's models:
//
//   yoke plan MODEL --json --speculate on | verify_bench MODEL
//
// The scheduler drives the plan's one rank within this process. Prints a JSON line for each size.
#include <google/protobuf/util/json_util.h>

#include <cstdio>
#include <deque>
#include <iostream>
#include <iterator>
#include <random>

#include "common/base/affinity.h"
#include "common/files/errors.h"
#include "common/model/draft_head.h"
#include "coordinator/scheduler/scheduler.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/step_runner.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace yoke {
namespace {

constexpr int kRounds = 3;
constexpr int kReplyTokens = 256;

struct Mean {
  double seconds = 0;
  int count = 0;

  double milliseconds() const { return count == 0 ? 0 : 1e3 * seconds / count; }
};

struct Times {
  int rows = 1;
  Mean drafting, verifying;
  int64_t missed_bytes = 0;  // Of the experts that verifying found outside VRAM.
};

// Like one of measure.py's.
TokenRequest MakeRequest(int vocabulary, std::mt19937& random) {
  constexpr int kTopic = 32;
  TokenRequest request = {.max_tokens = kReplyTokens, .sampling = {.top_k = 40, .seed = random()}};
  const int topic = std::uniform_int_distribution(9, vocabulary / kTopic - 1)(random) * kTopic;
  for (int i = 0; i < kTopic; ++i) request.prompt.push_back(topic + i);
  return request;
}

absl::Status TimeReply(StepRunner& runner, const v1::Plan& plan, std::mt19937& random,
                       Times& times) {
  SchedulerLimits limits = SchedulerLimits::For(plan);
  limits.drafts = {.tokens = times.rows - 1, .at_a_loss = true, .has_head = true};
  limits.reuses_prefixes = false;
  Scheduler scheduler(limits, {plan.prompt_options().begin(), plan.prompt_options().end()});
  scheduler.Add(0, MakeRequest(limits.vocabulary, random), [](const TokenUpdate&) {});
  for (std::deque<internal::Step> sent;; sent.pop_front()) {
    while (std::optional<internal::Step> step = scheduler.NextStep()) {
      RETURN_IF_ERROR(runner.Submit(sent.emplace_back(*std::move(step))));
    }
    if (sent.empty()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const internal::StepReport report, runner.NextReport());
    RETURN_IF_ERROR(scheduler.Report(report));
    const bool drafts = sent.front().has_draft();
    if (report.number() == 0 || report.outputs_size() != times.rows - (drafts ? 1 : 0)) continue;
    Mean& mean = drafts ? times.drafting : times.verifying;
    mean = {mean.seconds + report.seconds() + report.idle_seconds(), mean.count + 1};
    times.missed_bytes += report.traffic().hot_bytes();
  }
}

absl::StatusOr<std::unique_ptr<StepRunner>> Start(const std::string& path, const v1::Plan& plan) {
  ASSIGN_OR_RETURN(ModelSpec model, OpenModel(path));
  RETURN_IF_ERROR(AddDraftHead(model, plan.draft_head()));
  ASSIGN_OR_RETURN(const std::vector<int> cpus, ParseCpuList(plan.ranks(0).cpus()));
  absl::StatusOr<std::unique_ptr<Backend>> backend = Invalid("this build has no CUDA");
  if (plan.ranks(0).gpu() < 0) backend = MakeCpuBackend(cpus);
#ifdef YOKE_CUDA
  if (plan.ranks(0).gpu() >= 0) backend = MakeCudaBackend(plan.ranks(0).gpu_uuid());
#endif
  RETURN_IF_ERROR(backend.status());
  return StartRank(model, plan, 0, *std::move(backend), nullptr, nullptr, {.cpus = cpus});
}

absl::Status Bench(std::span<char*> words) {
  v1::Plan plan;
  const std::string json(std::istreambuf_iterator<char>(std::cin), {});
  if (words.size() != 1 || !google::protobuf::util::JsonStringToMessage(json, &plan).ok() ||
      plan.ranks_size() != 1 || plan.draft_head().empty()) {
    return Invalid("usage: verify_bench MODEL, with a plan of one rank and a draft head as input");
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<StepRunner> runner, Start(words[0], plan));
  std::mt19937 random(std::random_device{}());
  Times sizes[] = {{1}, {2}, {4}, {8}};
  for (Times warm_up : sizes) RETURN_IF_ERROR(TimeReply(*runner, plan, random, warm_up));
  for (int round = 0; round < kRounds; ++round) {
    for (Times& times : sizes) RETURN_IF_ERROR(TimeReply(*runner, plan, random, times));
  }
  for (const auto& [rows, drafting, verifying, missed_bytes] : sizes) {
    std::printf(
        "{\"rows\": %d, \"drafting_ms\": %.3f, \"verifying_ms\": %.3f, \"missed_mb\": %.1f}\n",
        rows, drafting.milliseconds(), verifying.milliseconds(),
        1e-6 * static_cast<double>(missed_bytes) / verifying.count);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  const absl::Status status = yoke::Bench({argv + 1, argv + argc});
  if (!status.ok()) std::fprintf(stderr, "verify_bench: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
