// Which hosts have joined the coordinator, and which place in the plan each one has.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/blocking_queue.h"
#include "coordinator/supervisor/remote_hosts.h"
#include "proto/cluster.pb.h"

namespace yoke {

// As in "box2 at 10.0.0.2".
std::string HostLabel(const std::string& hostname, const std::string& address);

// Knows nothing of the transport: a host's connection is the queue of what is to be sent to it. Any
// thread may call any method.
class Roster final : public RemoteHosts {
 public:
  using Outbox = BlockingQueue<std::shared_ptr<const internal::HostCommand>>;

  // `hosts` counts the coordinator's own. `log` gets each coming and going.
  Roster(int hosts, std::function<void(std::string_view)> log)
      : log_(std::move(log)), members_(hosts - 1) {}

  // What hosts must offer while there is no plan: CPUs or GPUs, and their part of `ranks`, which is
  // 0 without --ranks.
  void Require(bool on_cpus, int ranks);

  // Gives the host a vacant place, and a Welcome. Once the places are settled, a host gets back its
  // own, or else one whose ranks it can run. Fails with FailedPrecondition if no place would suit
  // it, and with ResourceExhausted if one may later. `outbox` must last until Remove.
  absl::Status Add(internal::Offer offer, Outbox& outbox);
  void Remove(const Outbox& outbox);
  void Receive(const Outbox& outbox, internal::RelayedMessage relayed);

  // The coordinator is about to drop all hosts, which is no news.
  void Close();

  int CountAbsent() const;

  // If no host is absent, numbers them by their addresses and returns the offers of hosts 1, 2 and
  // so on. Otherwise returns none.
  std::vector<internal::Offer> Settle();

  std::string NameOf(int host) const override;
  bool IsConnected(int host) const override;
  int NewestHost() const override;
  void Dismiss(int host, std::string_view reason) override;
  v1::Plan StartWorkers(const internal::Assignment& assignment, const LinkWorkarounds& workarounds,
                        RankServer::Receiver receiver) override;
  void Send(const internal::Command& command) override;
  void StopWorkers() override;

 private:
  struct Member {
    internal::Offer offer;      // The last one.
    Outbox* outbox = nullptr;   // Null while the place is vacant.
    Interval ranks;             // Empty unless this connection has workers.
    int64_t arrival = 0;        // Counts the joins.
    int64_t generation = 0;     // Of this connection's last workers.
    bool is_successor = false;  // Whether the plan was made for another offer.
    bool is_dismissed = false;

    bool is_connected() const { return outbox != nullptr && !is_dismissed; }
  };

  // These need the lock.
  int HostOf(const Member& member) const { return static_cast<int>(&member - members_.data()) + 1; }
  absl::Status CheckHardware(const internal::Offer& offer, const Member& place) const;
  absl::StatusOr<Member*> FindPlace(const internal::Offer& offer);
  void Dismiss(Member& member, const absl::Status& reason);
  std::string NameOf(const Member& member) const;
  void MoveRanksToSuccessors();
  void ReportLoss(Member& member);
  void SendToWorking(internal::HostCommand command);

  const std::function<void(std::string_view)> log_;
  mutable std::mutex mutex_;  // Guards the rest.
  std::vector<Member> members_;
  bool on_cpus_ = false;
  int least_ranks_ = 1;
  bool is_settled_ = false;
  bool is_closed_ = false;
  v1::Plan plan_;  // Of the last workers.
  int64_t arrivals_ = 0;
  int64_t generation_ = 0;
  RankServer::Receiver receiver_;
};

}  // namespace yoke
