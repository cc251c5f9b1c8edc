#include "coordinator/cluster/relay.h"

#include <vector>

#include "absl/strings/str_format.h"
#include "common/model/host_ranks.h"

namespace yoke {

absl::Status Relay::Obey(internal::HostCommand command) {
  RETURN_IF_ERROR(command.has_start() ? model_.files.CheckPaths() : model_.files.CheckOpenFiles());
  if (command.has_start() || command.has_stop()) StopWorkers();
  if (command.has_start()) StartWorkers(std::move(*command.mutable_start()));
  if (command.has_command() && workers_) workers_->Send(std::move(*command.mutable_command()));
  return absl::OkStatus();
}

absl::Status Relay::Poll() {
  const Interval ranks = workers_ ? workers_->ranks() : Interval();
  for (int rank = ranks.begin; rank < ranks.end; ++rank) {
    if (std::optional<internal::Exit> exit = workers_->PollExit(rank)) {
      internal::WorkerMessage message;
      *message.mutable_exit() = *std::move(exit);
      Forward(generation_, rank, std::move(message));
    }
  }
  return model_.files.CheckOpenFiles();
}

void Relay::StartWorkers(internal::StartWorkers start) {
  internal::Assignment& assignment = *start.mutable_assignment();
  v1::Plan& plan = *assignment.mutable_plan();
  const Interval ranks = RanksOfHost(plan, start.host());
  std::vector<std::string> uuids;
  for (int rank = ranks.begin; rank < ranks.end; ++rank) {
    if (plan.ranks(rank).gpu() >= 0) uuids.push_back(plan.ranks(rank).gpu_uuid());
  }
  claims_ = ClaimGpus(uuids);
  if (!assignment.model_path().empty()) {  // Otherwise the workers only measure.
    log_(absl::StrFormat("starting %d of the %d ranks, as host %d", ranks.size(), plan.ranks_size(),
                         start.host()));
    assignment.set_model_path(model_.path);
    assignment.set_mmproj_path(model_.mmproj_path);
    if (!plan.draft_head().empty()) plan.set_draft_head(model_.draft_head);
  }

  generation_ = start.generation();
  const WorkerOptions options = {.workarounds = {start.p2p_off(), start.cumem_host_off()},
                                 .network = network_};
  auto workers = HostWorkers::Start(assignment, start.host(), options, LinkTrial(plan, options),
                                    std::bind_front(&Relay::Forward, this, generation_));
  if (workers.ok()) {
    workers_ = *std::move(workers);
    return;
  }
  internal::WorkerMessage message;
  message.mutable_failure()->set_code(workers.status().raw_code());
  message.mutable_failure()->set_message(std::string(workers.status().message()));
  Forward(generation_, ranks.begin, std::move(message));
}

void Relay::StopWorkers() {
  if (workers_) {
    workers_->CloseStreams();
    workers_->End(kTimeToAbort, [] { return false; });
  }
  workers_.reset();
  claims_.clear();
}

void Relay::Forward(int64_t generation, int rank,
                    std::optional<internal::WorkerMessage> message) const {
  internal::HostMessage outer;
  internal::RelayedMessage& relayed = *outer.mutable_relayed();
  relayed.set_generation(generation);
  relayed.set_rank(rank);
  if (message) *relayed.mutable_message() = *std::move(message);
  send_(outer);
}

}  // namespace yoke
