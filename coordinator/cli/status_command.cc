#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/arithmetic.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"

namespace yoke {
namespace {

std::string DescribeRank(int index, const v1::RankPlan& rank) {
  const v1::MemoryBudget& memory = rank.memory();
  return absl::StrFormat("rank %d: %s, cores %s, %d MiB of weights, %d MiB of KV\n", index,
                         rank.gpu() < 0 ? "CPU" : absl::StrCat("GPU ", rank.gpu()), rank.cpus(),
                         DivideUp(memory.weight_bytes(), kMib), DivideUp(memory.kv_bytes(), kMib));
}

std::string Describe(const v1::StatusResponse& status) {
  std::string text = absl::StrFormat(
      "%s: %s (Yoke %s)\n", status.model(),
      absl::AsciiStrToLower(absl::StripPrefix(v1::State_Name(status.state()), "STATE_")),
      status.version());
  if (status.has_progress()) text += DescribeProgress(status.progress()) + "\n";
  if (!status.error().empty()) text += status.error() + "\n";
  if (!status.has_plan()) return text;

  const v1::Plan& plan = status.plan();
  absl::StrAppendFormat(&text, "%s split, a context of %d tokens, %d sequences at once\n",
                        plan.split(), plan.context(), plan.parallel());
  for (int i = 0; i < plan.ranks_size(); ++i) text += DescribeRank(i, plan.ranks(i));
  absl::StrAppendFormat(&text, "requests: %d running, %d queued\n", status.running_requests(),
                        status.queued_requests());
  absl::StrAppendFormat(&text, "tokens so far: %d of prompts computed, %d reused, %d generated\n",
                        status.prompt_tokens(), status.cached_tokens(), status.generated_tokens());
  return text;
}

}  // namespace

absl::Status StatusCommand(const std::string& address, bool json) {
  ASSIGN_OR_RETURN(const v1::StatusResponse status, Client(address).Status());
  return json ? PrintJson(status) : Print(Describe(status));
}

}  // namespace yoke
