#include "coordinator/plan/prompt_options.h"

#include <algorithm>

#include "common/files/errors.h"
#include "common/model/flow.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {
namespace {

constexpr v1::PromptPath kPaths[] = {v1::PROMPT_PATH_CPU, v1::PROMPT_PATH_OWN,
                                     v1::PROMPT_PATH_BORROWED, v1::PROMPT_PATH_SHARED};

void Offer(v1::PromptPath path, v1::Plan& plan) {
  const bool borrows = path >= v1::PROMPT_PATH_BORROWED;
  for (int rows = borrows ? plan.step_rows() : plan.own_rows(); rows >= plan.own_rows();
       rows /= 2) {
    v1::PromptOption& option = *plan.add_prompt_options();
    option.set_path(path);
    option.set_chunk_rows(rows);
    if (plan.exact()) return;
  }
}

}  // namespace

absl::Status CheckPromptPath(const PlanOptions& options) {
  if (options.prompt_path != "auto" &&
      std::ranges::count(kPaths, options.prompt_path, PathName) == 0) {
    return Invalid("--prompt-path is \"%s\", but must be auto, cpu, own, borrowed or shared",
                   options.prompt_path);
  }
  if (options.exact && options.prompt_path == "cpu") {
    return Invalid("--exact computes every expert on the GPU, so --prompt-path cannot be cpu");
  }
  return absl::OkStatus();
}

absl::Status OfferPromptPaths(const PlanInputs& inputs, v1::Plan& plan) {
  if (plan.own_rows() == 0) return absl::OkStatus();
  const std::vector<RankSpeed> speeds = RankSpeeds(inputs.topology, inputs.rates, plan);
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (!plan.ranks(rank).has_tiers()) continue;
    v1::ExpertCache& cache = *plan.mutable_ranks(rank)->mutable_tiers()->mutable_cache();
    cache.set_pcie_bytes_per_second(speeds[rank].pcie_bytes_per_second.value);
    cache.set_cores_bytes_per_second(speeds[rank].cores_bytes_per_second.value);
  }

  const std::string& forced = inputs.options.prompt_path;
  for (const v1::PromptPath path : kPaths) {
    const bool is_wanted = forced != "auto" ? PathName(path) == forced
                                            : !plan.exact() || path == v1::PROMPT_PATH_BORROWED;
    if (is_wanted && (path != v1::PROMPT_PATH_SHARED || SharedFlowOf(plan))) Offer(path, plan);
  }
  if (!plan.prompt_options().empty()) return absl::OkStatus();
  return Invalid(
      "--prompt-path shared needs the layer split on two or more ranks, and an expert for each; "
      "under the other splits, the ranks share the experts on every path");
}

}  // namespace yoke
