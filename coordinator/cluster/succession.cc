#include "coordinator/cluster/succession.h"

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/placement.h"

namespace yoke {
namespace {

// The message leaves out what is free, so that a host that keeps trying logs it only once.
absl::Status Lacks(int64_t bytes, const std::string& where) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("the plan needs %d MiB free in %s; restart the server to plan for less",
                      DivideUp(bytes, kMib), where));
}

// A rank keeps its GPU if that is offered. Of the others, the largest gets the roomiest.
absl::StatusOr<GpuList> MatchGpus(const v1::Plan& before, GpuList offered) {
  if (std::ssize(offered) < before.ranks_size()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the plan needs %d GPUs, and it offers %d; restart the server to plan for "
                        "fewer",
                        before.ranks_size(), offered.size()));
  }
  GpuList gpus(before.ranks_size());
  std::vector<int> displaced;
  for (int rank = 0; rank < before.ranks_size(); ++rank) {
    const auto same = std::ranges::find(offered, before.ranks(rank).gpu_uuid(), &v1::Gpu::uuid);
    if (same == offered.end()) {
      displaced.push_back(rank);
    } else {
      gpus[rank] = *same;
      offered.erase(same);
    }
  }
  const auto bytes_of = [&](int rank) { return before.ranks(rank).memory().total_bytes(); };
  std::ranges::stable_sort(displaced, std::greater(), bytes_of);
  std::ranges::stable_sort(offered, std::greater(), &v1::Gpu::free_bytes);
  std::map<const v1::Gpu*, int64_t> needed_bytes;  // --devices may repeat a GPU.
  for (auto gpu = offered.begin(); const int rank : displaced) {
    needed_bytes[*gpu] += bytes_of(rank);
    if (needed_bytes[*gpu] > (*gpu)->free_bytes()) {
      return Lacks(needed_bytes[*gpu], absl::StrFormat("the VRAM of GPU %d", (*gpu)->index()));
    }
    gpus[rank] = *gpu++;
  }
  return gpus;
}

int64_t RamBytesOf(const v1::RankPlan& rank) {
  return rank.memory().parked_bytes() +
         (rank.gpu() < 0 ? rank.memory().total_bytes() : rank.tiers().hot_bytes());
}

}  // namespace

absl::StatusOr<v1::Plan> MoveRanksTo(const internal::Offer& offer, int host, v1::Plan plan) {
  const v1::Topology& topology = offer.topology();
  const v1::Plan before = PlacementOnHost(plan, host);
  absl::StatusOr<v1::Plan> placed =
      PlaceOnHost(topology, offer.devices(),
                  OnGpus(plan) ? std::nullopt : std::optional(before.ranks_size()), !OnGpus(plan));
  RETURN_IF_ERROR(placed.status());
  if (OnGpus(plan)) {
    GpuList offered;
    for (const int index : GpuIndices(*placed)) offered.push_back(FindGpu(topology, index));
    ASSIGN_OR_RETURN(const GpuList gpus, MatchGpus(before, offered));
    placed = PlaceGpuRanks(topology, gpus);
  }
  int64_t ram_bytes = 0;
  for (int index = RanksOfHost(plan, host).begin; const v1::RankPlan& place : placed->ranks()) {
    v1::RankPlan& rank = *plan.mutable_ranks(index++);
    rank.set_gpu(place.gpu());
    rank.set_gpu_uuid(place.gpu_uuid());
    rank.set_cpus(place.cpus());
    rank.set_numa_node(place.numa_node());
    ram_bytes += RamBytesOf(rank);
  }
  if (ram_bytes > topology.free_ram_bytes()) return Lacks(ram_bytes, "RAM");
  return plan;
}

}  // namespace yoke
