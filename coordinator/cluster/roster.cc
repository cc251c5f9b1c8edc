#include "coordinator/cluster/roster.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/model/host_ranks.h"

namespace yoke {
namespace {

std::shared_ptr<const internal::HostCommand> Shared(internal::HostCommand command) {
  return std::make_shared<const internal::HostCommand>(std::move(command));
}

bool HasGpus(const internal::Offer& offer, const std::vector<std::string>& uuids) {
  return std::ranges::all_of(uuids, [&](const std::string& uuid) {
    return std::ranges::count(offer.topology().gpus(), uuid, &v1::Gpu::uuid) > 0;
  });
}

// Hosts in containers on one machine may differ in nothing else.
std::vector<int> CoresOf(const internal::Offer& offer) {
  std::vector<int> cores;
  for (const v1::NumaNode& node : offer.topology().nodes()) {
    cores.insert(cores.end(), node.cpus().begin(), node.cpus().end());
  }
  return cores;
}

}  // namespace

std::string HostLabel(const std::string& hostname, const std::string& address) {
  return absl::StrCat(hostname, " at ", address);
}

// A host that comes back before its old connection has timed out must wait for its own place, and
// not take another's.
Roster::Member* Roster::FindPlace(const internal::Offer& offer) {
  const auto appeal = [&](const Member& member) {
    const internal::Offer& last = member.offer;
    const bool is_same_host = is_settled_ && last.hostname() == offer.hostname() &&
                              last.address() == offer.address() && CoresOf(last) == CoresOf(offer);
    return std::tuple(HasGpus(offer, member.gpu_uuids), is_same_host, member.outbox == nullptr,
                      is_settled_ && last.hostname() == offer.hostname());
  };
  Member& best = *std::ranges::max_element(members_, {}, appeal);
  return HasGpus(offer, best.gpu_uuids) ? &best : nullptr;
}

absl::Status Roster::Add(internal::Offer offer, Outbox& outbox) {
  const std::lock_guard lock(mutex_);
  Member* member = FindPlace(offer);
  if (member == nullptr) {
    const auto describe = [&](std::string* text, const Member& each) {
      absl::StrAppend(text, NameOf(each), " with ", absl::StrJoin(each.gpu_uuids, ", "));
    };
    return absl::FailedPreconditionError(absl::StrFormat(
        "it lacks the GPUs of the plan, which has %s; restart the server to plan for others",
        absl::StrJoin(members_, " and ", describe)));
  }
  if (member->outbox != nullptr) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the coordinator has no vacant place for it (--hosts %d)", members_.size() + 1));
  }
  member->offer = std::move(offer);
  member->outbox = &outbox;
  internal::HostCommand welcome;
  welcome.mutable_welcome();
  outbox.Push(Shared(std::move(welcome)));
  log_(NameOf(*member) + " has joined");
  return absl::OkStatus();
}

void Roster::Remove(const Outbox& outbox) {
  const std::lock_guard lock(mutex_);
  Member& member = *std::ranges::find(members_, &outbox, &Member::outbox);
  member.outbox = nullptr;
  log_(NameOf(member) + " is gone, or out of reach");
  ReportLoss(member);
}

void Roster::ReportLoss(Member& member) {
  if (member.ranks.empty()) return;
  internal::WorkerMessage message;
  message.mutable_exit()->set_description("was lost with its host");
  message.mutable_exit()->set_lost_host(true);
  receiver_(std::exchange(member.ranks, {}).begin, std::move(message));
}

void Roster::Receive(const Outbox& outbox, internal::RelayedMessage relayed) {
  const std::lock_guard lock(mutex_);
  const Interval ranks = std::ranges::find(members_, &outbox, &Member::outbox)->ranks;
  const int rank = relayed.rank();
  if (relayed.generation() != generation_ || rank < ranks.begin || rank >= ranks.end) return;
  receiver_(rank, relayed.has_message() ? std::optional(std::move(*relayed.mutable_message()))
                                        : std::nullopt);
}

int Roster::CountAbsent() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(std::ranges::count(members_, nullptr, &Member::outbox));
}

// In the order of their arrival, the hosts would get other layers at each start, and find none of
// them in their page caches.
std::vector<internal::Offer> Roster::Settle() {
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(members_, nullptr, &Member::outbox) > 0) return {};
  std::ranges::sort(members_, {}, [](const Member& member) {
    const std::string& address = member.offer.address();
    return std::tuple(address.size(), address, member.offer.devices(), CoresOf(member.offer));
  });
  is_settled_ = true;
  std::vector<internal::Offer> offers(members_.size());
  std::ranges::transform(members_, offers.begin(), &Member::offer);
  return offers;
}

std::string Roster::NameOf(const Member& member) const {
  std::string label = HostLabel(member.offer.hostname(), member.offer.address());
  if (!is_settled_) return label;
  return absl::StrFormat("host %d (%s)", &member - members_.data() + 1, label);
}

std::string Roster::NameOf(int host) const {
  const std::lock_guard lock(mutex_);
  return NameOf(members_[host - 1]);
}

bool Roster::IsConnected(int host) const {
  const std::lock_guard lock(mutex_);
  return members_[host - 1].outbox != nullptr;
}

void Roster::StartWorkers(const internal::Assignment& assignment,
                          const LinkWorkarounds& workarounds, RankServer::Receiver receiver) {
  const std::lock_guard lock(mutex_);
  receiver_ = std::move(receiver);
  internal::HostCommand command;
  internal::StartWorkers& start = *command.mutable_start();
  *start.mutable_assignment() = assignment;
  start.set_generation(++generation_);
  start.set_p2p_off(workarounds.p2p_off);
  start.set_cumem_host_off(workarounds.cumem_host_off);
  for (Member& member : members_) {
    start.set_host(start.host() + 1);
    member.ranks = RanksOfHost(assignment.plan(), start.host());
    member.gpu_uuids.clear();
    for (const v1::RankPlan& rank : assignment.plan().ranks()) {
      if (rank.host() == start.host() && rank.gpu() >= 0) {
        member.gpu_uuids.push_back(rank.gpu_uuid());
      }
    }
    if (member.outbox != nullptr) {
      member.outbox->Push(Shared(command));
    } else {
      ReportLoss(member);
    }
  }
}

void Roster::SendToWorking(internal::HostCommand command) {
  const auto shared = Shared(std::move(command));
  for (const Member& member : members_) {
    if (!member.ranks.empty()) member.outbox->Push(shared);
  }
}

void Roster::Send(const internal::Command& command) {
  internal::HostCommand relayed;
  *relayed.mutable_command() = command;
  const std::lock_guard lock(mutex_);
  SendToWorking(std::move(relayed));
}

void Roster::StopWorkers() {
  internal::HostCommand command;
  command.mutable_stop();
  const std::lock_guard lock(mutex_);
  SendToWorking(std::move(command));
  for (Member& member : members_) member.ranks = {};
  receiver_ = nullptr;
}

}  // namespace yoke
