#include "worker/rpc/connection.h"

#include <cstdlib>
#include <set>
#include <string_view>
#include <utility>

#include "common/model/host_ranks.h"
#include "worker/collectives/gloo_collectives.h"
#include "worker/collectives/host_collectives.h"
#include "worker/collectives/shared_memory.h"

#ifdef YOKE_CUDA
#include "worker/collectives/direct/direct_link.h"
#include "worker/collectives/nccl/nccl_collectives.h"
#endif

namespace yoke {
namespace {

// Either is null where it is not needed: `all` with one host, and `local` on a host with one rank.
struct Communicators {
  std::unique_ptr<Collectives> all, local;
  std::vector<LinkCandidate> direct_links;  // Among the ranks of `local`.
};

absl::Status ConnectCpus(const internal::Assignment& assignment, int rank, Interval host,
                         const Meeting& meet, Communicators& made) {
  const int ranks = assignment.plan().ranks_size();
  if (host.size() < ranks) {
    const auto exchange = [&](std::vector<std::string> addresses) {
      for (const auto& peer : meet(addresses)) addresses[peer.rank()] = peer.values(rank);
      return addresses;
    };
    ASSIGN_OR_RETURN(made.all,
                     MakeGlooCollectives(assignment.network_address(), rank, ranks, exchange));
  }
  if (host.size() > 1) {
    ASSIGN_OR_RETURN(made.local, MakeSharedMemoryCollectives(assignment.shared_memory_fd(),
                                                             rank - host.begin, host.size()));
  }
  return absl::OkStatus();
}

#ifdef YOKE_CUDA
// The first rank of a communicator makes its id.
absl::Status ConnectGpus(int rank, int ranks, Interval host, Backend& backend, const Meeting& meet,
                         Communicators& made) {
  std::vector<std::string> ids(2);
  if (host.size() < ranks && rank == 0) {
    ASSIGN_OR_RETURN(ids[0], MakeNcclId());
  }
  if (host.size() > 1 && rank == host.begin) {
    ASSIGN_OR_RETURN(ids[1], MakeNcclId());
  }
  const std::vector<internal::Rendezvous> peers = meet(ids);
  if (host.size() < ranks) {
    ASSIGN_OR_RETURN(made.all, MakeNcclCollectives(peers[0].values(0), rank, ranks, backend));
  }
  if (host.size() > 1) {
    ASSIGN_OR_RETURN(made.local, MakeNcclCollectives(peers[host.begin].values(1), rank - host.begin,
                                                     host.size(), backend));
  }
  return absl::OkStatus();
}

// Where peer-to-peer access is turned off because it is broken, trying it could wedge a card.
absl::StatusOr<std::string> OfferInboxIfSafe(DirectRoute& route, int ranks, Backend& backend) {
  const char* is_off = std::getenv("NCCL_P2P_DISABLE");
  if (is_off != nullptr && std::string_view(is_off) == "1") {
    return absl::UnavailableError("NCCL_P2P_DISABLE is set");
  }
  return OfferInbox(route, ranks, backend);
}

// The ranks of all hosts call it, since all must come to a meeting.
std::vector<LinkCandidate> OpenDirectLinks(const internal::Assignment& assignment, int rank,
                                           Interval host, Backend& backend, const Meeting& meet) {
  // The coordinator notices a dead or frozen peer far sooner, and aborts.
  constexpr std::chrono::hours kTimeout{1};
  if (assignment.skips_direct_path() ||
      !MayExchangeDirectly(host.size(), assignment.plan().exact())) {
    meet({});
    return {};
  }
  std::vector<LinkCandidate> links;
  const auto add = [&](const char* name, absl::StatusOr<DirectRoute> route) {
    links.push_back({name, route.ok() ? MakeDirectLink(*std::move(route), rank - host.begin,
                                                       host.size(), backend, kTimeout)
                                      : route.status()});
  };
  DirectRoute peers;
  const absl::StatusOr<std::string> handle = OfferInboxIfSafe(peers, host.size(), backend);
  const std::vector<internal::Rendezvous> offers = meet({handle.value_or("")});
  absl::Status opened = handle.status();
  for (int other = host.begin; other < host.end && opened.ok(); ++other) {
    if (other != rank) opened = OpenOutbox(peers, offers[other].values(0));
  }
  add("through peer memory", opened.ok() ? absl::StatusOr<DirectRoute>(std::move(peers)) : opened);
  add("through RAM", RouteThroughRam(assignment.shared_memory_fd(), host.size(), backend));
  return links;
}
#endif

bool SharesGpu(const v1::Plan& plan, Interval host) {
  std::set<int> gpus;
  for (int rank = host.begin; rank < host.end; ++rank) gpus.insert(plan.ranks(rank).gpu());
  return std::ssize(gpus) < host.size();
}

absl::StatusOr<FastPathReport> TestHost(Communicators& made, const FastPathTrial& trial) {
  if (made.local != nullptr) {
    RETURN_IF_ERROR(CheckCollectives(*made.local, trial.backend, trial.rank, trial.ranks));
  }
  if (made.direct_links.empty()) return FastPathReport();
  return AddFastPath(made.local, std::move(made.direct_links), trial);
}

}  // namespace

absl::StatusOr<FastPathReport> ConnectRanks(const internal::Assignment& assignment, int rank,
                                            Backend& backend, const Meeting& meet,
                                            std::unique_ptr<Collectives>& collectives) {
  const v1::Plan& plan = assignment.plan();
  const Interval host = RanksOfHost(plan, plan.ranks(rank).host());
  Communicators made;
  absl::Status status;
  if (plan.ranks(rank).gpu() < 0) status = ConnectCpus(assignment, rank, host, meet, made);
#ifdef YOKE_CUDA
  if (plan.ranks(rank).gpu() >= 0) {
    status = ConnectGpus(rank, plan.ranks_size(), host, backend, meet, made);
    if (status.ok()) made.direct_links = OpenDirectLinks(assignment, rank, host, backend, meet);
  }
#endif
  absl::StatusOr<FastPathReport> report =
      status.ok() ? TestHost(made, {backend, rank - host.begin, host.size(), SharesGpu(plan, host)})
                  : status;
  if (made.all == nullptr) {
    collectives = std::move(made.local);
    return report;
  }
  collectives =
      MakeHostCollectives(RanksOfHosts(plan), rank, std::move(made.all), std::move(made.local));
  RETURN_IF_ERROR(report.status());
  RETURN_IF_ERROR(CheckCollectives(*collectives, backend, rank, plan.ranks_size()));
  return report;
}

}  // namespace yoke
