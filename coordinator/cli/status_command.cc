#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/service/states.h"

namespace yoke {
namespace {

std::string DescribeRank(const v1::Plan& plan, int index) {
  const v1::RankPlan& rank = plan.ranks(index);
  const v1::MemoryBudget& memory = rank.memory();
  return absl::StrFormat("rank %d: %s%s, cores %s, %d MiB of weights, %d MiB of KV\n", index,
                         DescribeHostOf(plan, rank),
                         rank.gpu() < 0 ? "CPU" : absl::StrCat("GPU ", rank.gpu()), rank.cpus(),
                         DivideUp(memory.weight_bytes(), kMib), DivideUp(memory.kv_bytes(), kMib));
}

std::string DescribePool(const v1::PoolStatus& pool) {
  std::string text = absl::StrFormat("rank %d's %s pool: %d MiB", pool.rank(), pool.name(),
                                     DivideUp(pool.bytes(), kMib));
  for (const auto& [node, pages] :
       std::map<int, int64_t>(pool.pages().begin(), pool.pages().end())) {
    absl::StrAppendFormat(&text, ", %d pages on node %d", pages, node);
  }
  return text + "\n";
}

std::string DescribeExperts(const v1::ExpertStatus& experts) {
  const std::string path = DescribePath(experts.last_path(), experts.last_chunk_tokens());
  return DescribeTraffic(experts.traffic()) + "\n" +
         (path.empty() ? "" : "the last prompt ran" + path + "\n");
}

std::string DescribeModel(const v1::ModelStatus& model) {
  return absl::StrFormat("model %s: %s, %d requests waiting%s\n", model.name(),
                         model.loaded() ? "loaded" : "not loaded", model.waiting_requests(),
                         model.error().empty() ? "" : "; its last load failed: " + model.error());
}

std::string Describe(const v1::StatusResponse& status) {
  std::string text = absl::StrFormat("%s: %s (Yoke %s)\n", status.model(),
                                     StateName(status.state()), status.version());
  if (status.has_progress()) text += DescribeProgress(status.progress()) + "\n";
  if (!status.error().empty()) text += status.error() + "\n";
  for (const v1::ModelStatus& model : status.models()) {
    if (status.models_size() > 1 || !model.error().empty()) text += DescribeModel(model);
  }
  if (!status.has_plan()) return text;

  const v1::Plan& plan = status.plan();
  absl::StrAppendFormat(&text, "%s split, a context of %d tokens, %d sequences at once\n",
                        plan.split(), plan.context(), plan.parallel());
  for (int i = 0; i < plan.ranks_size(); ++i) text += DescribeRank(plan, i);
  for (const v1::PoolStatus& pool : status.pools()) text += DescribePool(pool);
  for (int rank = 0; rank < status.locked_bytes_size(); ++rank) {
    if (status.locked_bytes(rank) == 0) continue;
    absl::StrAppendFormat(&text, "rank %d has page-locked %d MiB\n", rank,
                          DivideUp(status.locked_bytes(rank), kMib));
  }
  if (status.has_experts()) text += DescribeExperts(status.experts());
  absl::StrAppendFormat(&text, "requests: %d running, %d queued\n", status.running_requests(),
                        status.queued_requests());
  absl::StrAppendFormat(&text, "tokens so far: %d of prompts computed, %d reused, %d generated\n",
                        status.prompt_tokens(), status.cached_tokens(), status.generated_tokens());
  if (const v1::DraftStatus& drafts = status.drafts(); drafts.drafted_tokens() > 0) {
    absl::StrAppendFormat(&text, "drafts: %.0f%% of %d tokens accepted, for a gain of %.2f times\n",
                          100 * drafts.acceptance_rate(), drafts.drafted_tokens(), drafts.gain());
  }
  if (status.restarts() > 0)
    absl::StrAppend(&text, "restarts of the ranks: ", status.restarts(), "\n");
  return text;
}

}  // namespace

absl::Status StatusCommand(const std::string& address, bool json, const ClientOptions& options) {
  ASSIGN_OR_RETURN(const Client client, Client::Make(address, options));
  ASSIGN_OR_RETURN(const v1::StatusResponse status, client.Status());
  return json ? PrintJson(status) : Print(Describe(status));
}

}  // namespace yoke
