#include "coordinator/cluster/roster.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/cluster/succession.h"
#include "coordinator/plan/hosts.h"

namespace yoke {
namespace {

std::shared_ptr<const internal::HostCommand> Shared(internal::HostCommand command) {
  return std::make_shared<const internal::HostCommand>(std::move(command));
}

// The planner's refusals are final for the host.
absl::Status AsRefusal(const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? absl::FailedPreconditionError(status.message()) : status;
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

void Roster::Require(bool on_cpus, int ranks) {
  const std::lock_guard lock(mutex_);
  on_cpus_ = on_cpus;
  least_ranks_ = std::max(ranks / static_cast<int>(members_.size() + 1), 1);
}

absl::Status Roster::CheckHardware(const internal::Offer& offer, const Member& place) const {
  return AsRefusal(
      plan_.ranks().empty()
          ? PlaceOnHost(offer.topology(), offer.devices(), least_ranks_, on_cpus_).status()
          : MoveRanksTo(offer, HostOf(place), plan_).status());
}

// A host that comes back before its old connection has timed out must wait for its own place, and
// not take another's.
absl::StatusOr<Roster::Member*> Roster::FindPlace(const internal::Offer& offer) {
  const auto appeal = [&](const Member& member) {
    const internal::Offer& last = member.offer;
    const absl::Status hardware = CheckHardware(offer, member);
    const bool has_same_name = is_settled_ && last.hostname() == offer.hostname();
    const bool is_same_host = has_same_name && last.address() == offer.address() &&
                              last.devices() == offer.devices() && CoresOf(last) == CoresOf(offer);
    return std::tuple(!absl::IsFailedPrecondition(hardware), is_same_host, member.outbox == nullptr,
                      hardware.ok(), has_same_name);
  };
  Member& best = *std::ranges::max_element(members_, {}, appeal);
  const absl::Status hardware = CheckHardware(offer, best);
  if (best.outbox != nullptr && !absl::IsFailedPrecondition(hardware)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the coordinator has no vacant place for it (--hosts %d)", members_.size() + 1));
  }
  RETURN_IF_ERROR(hardware);
  return &best;
}

absl::Status Roster::Add(internal::Offer offer, Outbox& outbox) {
  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(Member* const member, FindPlace(offer));
  *member = {.offer = std::move(offer),
             .outbox = &outbox,
             .arrival = ++arrivals_,
             .is_successor = is_settled_};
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
  if (!is_closed_ && !member.is_dismissed) log_(NameOf(member) + " is gone, or out of reach");
  ReportLoss(member);
}

void Roster::Close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
}

void Roster::Dismiss(int host, std::string_view reason) {
  const std::lock_guard lock(mutex_);
  Member& member = members_[host - 1];
  if (member.outbox != nullptr && member.generation == generation_) {
    Dismiss(member, absl::FailedPreconditionError(std::string(reason)));
  }
}

void Roster::Dismiss(Member& member, const absl::Status& reason) {
  internal::HostCommand command;
  command.mutable_dismissal()->set_code(reason.raw_code());
  command.mutable_dismissal()->set_message(std::string(reason.message()));
  member.outbox->Push(Shared(std::move(command)));
  member.is_dismissed = true;
  log_(absl::StrCat(NameOf(member), " is sent away, since ", reason.message()));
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
  return absl::StrFormat("host %d (%s)", HostOf(member), label);
}

std::string Roster::NameOf(int host) const {
  const std::lock_guard lock(mutex_);
  return NameOf(members_[host - 1]);
}

bool Roster::IsConnected(int host) const {
  const std::lock_guard lock(mutex_);
  return members_[host - 1].is_connected();
}

int Roster::NewestHost() const {
  const std::lock_guard lock(mutex_);
  return HostOf(*std::ranges::max_element(members_, {}, &Member::arrival));
}

// A plan may have grown since a successor was let in, if that was during the link test.
void Roster::MoveRanksToSuccessors() {
  for (Member& member : members_) {
    if (!member.is_connected() || !member.is_successor) continue;
    absl::StatusOr<v1::Plan> moved = MoveRanksTo(member.offer, HostOf(member), plan_);
    if (moved.ok()) {
      plan_ = *std::move(moved);
    } else {
      Dismiss(member, AsRefusal(moved.status()));
    }
  }
}

v1::Plan Roster::StartWorkers(const internal::Assignment& assignment,
                              const LinkWorkarounds& workarounds, RankServer::Receiver receiver) {
  const std::lock_guard lock(mutex_);
  receiver_ = std::move(receiver);
  plan_ = assignment.plan();
  MoveRanksToSuccessors();
  internal::HostCommand command;
  internal::StartWorkers& start = *command.mutable_start();
  *start.mutable_assignment() = assignment;
  *start.mutable_assignment()->mutable_plan() = plan_;
  start.set_generation(++generation_);
  start.set_p2p_off(workarounds.p2p_off);
  start.set_cumem_host_off(workarounds.cumem_host_off);
  for (Member& member : members_) {
    start.set_host(start.host() + 1);
    member.ranks = RanksOfHost(assignment.plan(), start.host());
    member.generation = generation_;
    if (member.is_connected()) {
      member.outbox->Push(Shared(command));
    } else {
      ReportLoss(member);
    }
  }
  return plan_;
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
