#include <chrono>
#include <filesystem>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/model/draft_head.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/hosts.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/cluster/cluster_client.h"
#include "coordinator/cluster/fingerprint.h"
#include "coordinator/topology/discover.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kRetryInterval(250);

// A file that the coordinator names may lie beside the model here.
std::string CompanionHere(const std::string& name) {
  std::error_code error;
  return name.starts_with('/') && !std::filesystem::exists(name, error) ? "auto" : name;
}

absl::StatusOr<LocalModel> OpenLocalModel(const internal::ModelNames& names,
                                          const std::optional<std::string>& own_name) {
  const absl::StatusOr<OpenedModel> opened =
      DownloadModel({.model = own_name.value_or(names.model()),
                     .mmproj = CompanionHere(names.mmproj()),
                     .mtp = CompanionHere(names.mtp())},
                    ShowProgress);
  if (absl::IsNotFound(opened.status()) && !own_name) {
    return absl::NotFoundError(absl::StrCat(
        opened.status().message(), "; --model names this host's copy of the coordinator's model"));
  }
  RETURN_IF_ERROR(opened.status());
  const ModelSpec& model = opened->spec;
  FileWatch files(AllFilesOf(model));
  return LocalModel{.path = opened->path,
                    .mmproj_path = model.vision ? model.vision->files->path.string() : "",
                    .draft_head = model.draft_head ? DraftHeadName(model) : "",
                    .fingerprint = FingerprintOf(model),
                    .files = std::move(files)};
}

class Joiner {
 public:
  Joiner(const JoinOptions& options, HostAndPort coordinator, ClusterKey key)
      : options_(options), coordinator_(std::move(coordinator)), key_(std::move(key)) {}

  // Returns why this host is not, or is no longer, a part of the cluster.
  absl::Status Attempt() {
    ASSIGN_OR_RETURN(const auto client, ClusterClient::Make(coordinator_, key_));
    ASSIGN_OR_RETURN(const internal::ModelNames names, client->GetModel());
    // A host that comes back must not ask the hub, which may have a new revision by now.
    if (!model_ || names.SerializeAsString() != names_ || !model_->files.CheckPaths().ok()) {
      model_.reset();
      ASSIGN_OR_RETURN(model_, OpenLocalModel(names, options_.model));
      names_ = names.SerializeAsString();
    }
    ASSIGN_OR_RETURN(v1::Topology topology, DiscoverTopology());
    return client->Join({.model = *model_,
                         .topology = std::move(topology),
                         .devices = options_.devices,
                         .check_for_stop = [] { return CheckForStop(); },
                         .log = [this](std::string_view line) { Tell(std::string(line)); }});
  }

  // Logs nothing twice in a row, since a wait may last for days.
  void Tell(const std::string& line) {
    if (std::exchange(last_line_, line) != line) Log(line);
  }

 private:
  const JoinOptions& options_;
  const HostAndPort coordinator_;
  const ClusterKey key_;
  std::optional<LocalModel> model_;
  std::string names_;  // From which `model_` was opened.
  std::string last_line_;
};

}  // namespace

absl::Status JoinCommand(const JoinOptions& options) {
  ASSIGN_OR_RETURN(HostAndPort coordinator, SplitAddress(options.address, "yoke join"));
  ASSIGN_OR_RETURN(ClusterKey key, ChooseClusterKey(options.key_file));
  Joiner joiner(options, std::move(coordinator), std::move(key));
  while (true) {
    const absl::Status end = joiner.Attempt();
    if (!absl::IsUnavailable(end)) {
      return {end.code(), absl::StrCat("cannot join ", options.address, ": ", end.message())};
    }
    joiner.Tell(absl::StrCat("waiting to join ", options.address, ": ", end.message()));
    RETURN_IF_ERROR(CheckForStop(kRetryInterval));
  }
}

}  // namespace yoke
