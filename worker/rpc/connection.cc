#include "worker/rpc/connection.h"

#include <utility>

#include "common/model/host_ranks.h"
#include "worker/collectives/gloo_collectives.h"
#include "worker/collectives/host_collectives.h"
#include "worker/collectives/shared_memory.h"

#ifdef YOKE_CUDA
#include "worker/collectives/nccl/nccl_collectives.h"
#endif

namespace yoke {
namespace {

// Either is null where it is not needed: `all` with one host, and `local` on a host with one rank.
struct Communicators {
  std::unique_ptr<Collectives> all, local;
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
#endif

}  // namespace

absl::Status ConnectRanks(const internal::Assignment& assignment, int rank, Backend& backend,
                          const Meeting& meet, std::unique_ptr<Collectives>& collectives) {
  const v1::Plan& plan = assignment.plan();
  const Interval host = RanksOfHost(plan, plan.ranks(rank).host());
  Communicators made;
  absl::Status status;
  if (plan.ranks(rank).gpu() < 0) status = ConnectCpus(assignment, rank, host, meet, made);
#ifdef YOKE_CUDA
  if (plan.ranks(rank).gpu() >= 0) {
    status = ConnectGpus(rank, plan.ranks_size(), host, backend, meet, made);
  }
#endif
  if (status.ok() && made.local != nullptr) {
    status = CheckCollectives(*made.local, backend, rank - host.begin, host.size());
  }
  if (made.all == nullptr) {
    collectives = std::move(made.local);
    return status;
  }
  collectives =
      MakeHostCollectives(RanksOfHosts(plan), rank, std::move(made.all), std::move(made.local));
  RETURN_IF_ERROR(status);
  return CheckCollectives(*collectives, backend, rank, plan.ranks_size());
}

}  // namespace yoke
