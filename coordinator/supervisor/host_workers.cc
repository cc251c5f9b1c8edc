#include "coordinator/supervisor/host_workers.h"

#include <sys/mman.h>

#include <cerrno>
#include <utility>

#include "common/base/file_descriptor.h"
#include "common/model/host_ranks.h"
#include "coordinator/supervisor/launch.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kTimeToDie{30};

}  // namespace

absl::StatusOr<std::unique_ptr<HostWorkers>> HostWorkers::Start(internal::Assignment assignment,
                                                                int host,
                                                                const WorkerOptions& options,
                                                                const LinkTrial& links,
                                                                RankServer::Receiver receiver) {
  ASSIGN_OR_RETURN(const std::string program,
                   options.program.empty() ? FindWorkerProgram() : options.program);
  auto workers = std::make_unique<HostWorkers>();
  const Interval ranks = workers->ranks_ = RanksOfHost(assignment.plan(), host);
  ASSIGN_OR_RETURN(workers->server_, RankServer::Start(ranks, std::move(receiver)));

  const FileDescriptor shared(memfd_create("yoke-exchange", MFD_CLOEXEC));
  if (shared.get() < 0) return absl::ErrnoToStatus(errno, "cannot make the ranks' shared memory");
  for (int rank = ranks.begin; rank < ranks.end; ++rank) {
    Launch launch = WorkerLaunch(program, workers->server_->address(), assignment.plan(), rank,
                                 options.network);
    launch.shared_fd = shared.get();
    launch.second_fd = options.transfer_buffers_fd;
    launch.environment.merge(links.Environment());
    ASSIGN_OR_RETURN(workers->processes_.emplace_back(), ChildProcess::Start(launch));
  }

  assignment.set_shared_memory_fd(kInheritedFd);
  if (options.transfer_buffers_fd >= 0) assignment.set_transfer_buffers_fd(kInheritedFd + 1);
  assignment.set_network_address(options.network.address);
  internal::Command command;
  *command.mutable_assignment() = std::move(assignment);
  workers->Send(std::move(command));
  return workers;
}

std::optional<internal::Exit> HostWorkers::PollExit(int rank) {
  ChildProcess& process = *processes_[rank - ranks_.begin];
  const std::optional<std::string>& ending = process.Poll();
  if (!ending) return std::nullopt;
  internal::Exit exit;
  exit.set_description(*ending);
  exit.set_was_killed(process.was_killed());
  return exit;
}

void HostWorkers::Send(internal::Command command) {
  const auto shared = std::make_shared<const internal::Command>(std::move(command));
  for (int rank = ranks_.begin; rank < ranks_.end; ++rank) server_->Send(rank, shared);
}

void HostWorkers::End(std::chrono::milliseconds patience,
                      const std::function<bool()>& is_stopping) {
  const Clock::time_point exit_deadline = Clock::now() + patience;
  for (const auto& process : processes_) {
    process->AwaitExit(std::chrono::ceil<std::chrono::milliseconds>(exit_deadline - Clock::now()));
  }
  for (const auto& process : processes_) process->Kill();
  // A killed worker keeps its VRAM while it unlocks its pools, and its successor needs that VRAM.
  const Clock::time_point deadline = Clock::now() + kTimeToDie;
  for (const auto& process : processes_) {
    while (!is_stopping() && !process->Poll() && Clock::now() < deadline) {
      process->AwaitExit(kTimeToAbort);
    }
  }
  processes_.clear();
  CloseStreams();
}

}  // namespace yoke
