#include "coordinator/cli/hosts.h"

#include <algorithm>
#include <filesystem>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/files/errors.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/service_manager.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/cluster/fingerprint.h"
#include "coordinator/cluster/network.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/topology/discover.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kJoinCheckInterval(20);

absl::Status CheckOptions(const ModelOptions& options, const ServeOptions& serve) {
  const PlanOptions& plan = options.plan;
  const int hosts = *serve.cluster.hosts;
  if (!serve.cluster.address) {
    return Invalid("--hosts %d needs --cluster HOST:PORT, at which the others join", hosts);
  }
  if (hosts > kMaxRanks) return Invalid("--hosts is %d, but can be at most %d", hosts, kMaxRanks);
  if (plan.ranks.value_or(hosts) < hosts) {
    return Invalid("--ranks is %d, but counts the ranks of all %d hosts", *plan.ranks, hosts);
  }
  for (const auto& [is_given, option] :
       {std::pair{plan.auto_ranks, "--ranks auto"},
        {plan.subset.has_value(), "--subset"},
        {plan.cold_node || plan.auto_cold_node, "--cold-node"},
        {plan.prompt_path == "shared", "--prompt-path shared"},
        {options.instance.has_value(), "--instance"},
        {options.conversation_dir.has_value(), "--conversation-dir"},
        {!serve.added_models.empty(), "--add-model"},
        {serve.idle_unload_seconds.has_value(), "--idle-unload"}}) {
    if (is_given) return Invalid("%s does not work with several hosts (--hosts %d)", option, hosts);
  }
  return absl::OkStatus();
}

// The other hosts have working folders of their own.
std::string Portable(const std::string& name) {
  std::error_code error;
  const bool is_path = name != "auto" && std::filesystem::exists(name, error);
  return is_path ? std::filesystem::absolute(name, error).string() : name;
}

internal::ModelNames NamesOf(const ModelOptions& options, const ModelSpec& model) {
  internal::ModelNames names;
  names.set_model(Portable(options.model));
  names.set_mmproj(model.vision ? Portable(options.mmproj) : "off");
  names.set_mtp(model.draft_head != nullptr ? Portable(options.mtp) : "off");
  return names;
}

}  // namespace

absl::StatusOr<ClusterKey> ChooseClusterKey(const std::optional<std::string>& file) {
  const std::optional<std::string> path = file ? file : FindCredential("cluster-key");
  if (path) return ReadClusterKey(*path);
  return Invalid(
      "several hosts need --cluster-key-file FILE, with the same secret on each; `openssl rand "
      "-hex 32` makes one");
}

absl::StatusOr<std::shared_ptr<ClusterServer>> OpenCluster(const ModelOptions& options,
                                                           const ServeOptions& serve) {
  const ClusterOptions& cluster = serve.cluster;
  if (!cluster.hosts && cluster.address) return Invalid("--cluster needs --hosts N");
  if (cluster.hosts.value_or(1) == 1) return nullptr;
  RETURN_IF_ERROR(CheckOptions(options, serve));
  ASSIGN_OR_RETURN(ClusterKey key, ChooseClusterKey(cluster.key_file));
  ASSIGN_OR_RETURN(
      std::shared_ptr<ClusterServer> server,
      ClusterServer::Start({.address = *cluster.address,
                            .hosts = *cluster.hosts,
                            .key = std::move(key),
                            .silence_limit = FromSeconds(options.recovery.worker_timeout_seconds),
                            .log = Log}));
  Log(absl::StrFormat("listening for hosts to join at %s", server->address()));
  return server;
}

absl::StatusOr<JoinedHosts> AwaitHosts(const ModelOptions& options, const ModelSpec& model,
                                       const ProgressReport& report) {
  ClusterServer& cluster = *options.cluster;
  Roster& roster = *cluster.roster();
  ASSIGN_OR_RETURN(const v1::Topology topology, DiscoverTopology());
  roster.Require(RunsOnCpu(topology, options.plan.devices), options.plan.ranks.value_or(0));
  cluster.SetModel(NamesOf(options, model), FingerprintOf(model));
  std::vector<internal::Offer> offers;
  while ((offers = roster.Settle()).empty()) {
    const int absent = std::max(roster.CountAbsent(), 1);
    v1::Progress progress;
    progress.set_activity(
        absl::StrFormat("waiting for %d more host%s", absent, absent > 1 ? "s" : ""));
    report(progress);
    RETURN_IF_ERROR(CheckForStop(kJoinCheckInterval));
  }
  JoinedHosts joined{.remote = cluster.roster()};
  joined.on_absence = [report](const std::string& absence) {
    v1::Progress progress;
    progress.set_activity(absence.empty() ? "testing the machines" : absence);
    report(progress);
  };
  ASSIGN_OR_RETURN(joined.network, cluster.FindInterface(offers.front().address()));
  joined.hosts = {{HostLabel(OwnHostname(), joined.network.address), options.plan.devices}};
  for (const internal::Offer& offer : offers) {
    joined.hosts.push_back({HostLabel(offer.hostname(), offer.address()), offer.devices()});
    joined.topologies.push_back(offer.topology());
  }
  return joined;
}

}  // namespace yoke
