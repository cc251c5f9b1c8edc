#include "coordinator/plan/prompt_options.h"

#include "common/files/errors.h"
#include "common/model/flow.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/scheduler/expert_traffic.h"

namespace yoke {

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
  for (const v1::PromptPath path : {v1::PROMPT_PATH_CPU, v1::PROMPT_PATH_OWN,
                                    v1::PROMPT_PATH_BORROWED, v1::PROMPT_PATH_SHARED}) {
    const bool is_wanted = forced != "auto" ? PathName(path) == forced
                                            : !plan.exact() || path == v1::PROMPT_PATH_BORROWED;
    if (!is_wanted || (path == v1::PROMPT_PATH_SHARED && !SharedFlowOf(plan))) continue;
    const int most_rows = path >= v1::PROMPT_PATH_BORROWED ? plan.step_rows() : plan.own_rows();
    for (int rows = most_rows; rows >= (plan.exact() ? most_rows : plan.own_rows()); rows /= 2) {
      v1::PromptOption& option = *plan.add_prompt_options();
      option.set_path(path);
      option.set_chunk_rows(rows);
    }
  }
  if (!plan.prompt_options().empty()) return absl::OkStatus();
  return Invalid(
      "--prompt-path shared needs the layer split on two or more ranks, and an expert for each; "
      "under the other splits, the ranks share the experts on every path");
}

}  // namespace yoke
