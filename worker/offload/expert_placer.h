// Scores a layer's choices, brings its misses from the file into RAM, and decides which misses the
// device fetches at once, and which the CPU computes.
#pragma once

#include <span>
#include <vector>

#include "worker/offload/cpu_prefetcher.h"
#include "worker/offload/expert_cache.h"
#include "worker/offload/host_expert_store.h"
#include "worker/offload/miss_balancer.h"
#include "worker/offload/slots.h"

namespace yoke {

class ExpertPlacer {
 public:
  struct Parts {
    HostExpertStore& store;
    ExpertCache& cache;
    ExpertUses& uses;
    const std::byte** table;  // The device's slot table.
    bool fetches_all = false;
    Slots bounce_buffers;  // For the fetches of experts that are not page-locked, if it does.
  };

  struct Request {
    const HostExpertStore::Layer& layer;
    std::span<const ExpertCount> chosen;
    int rows = 0;
    bool is_read_ahead = false;     // The layer's experts of the file are in the page cache.
    SlotUpdate* fetches = nullptr;  // Receives the fetches. Null if the device awaits none.
  };

  struct Decision {
    int fetches = 0;
    std::vector<MissBalancer::Miss> hosted;  // What the CPU is to compute.
  };

  // `balancer` and `prefetcher` must outlive the placer.
  ExpertPlacer(const Parts& parts, MissBalancer& balancer, const CpuPrefetcher& prefetcher);

  // Adds to `traffic`. The result is valid until the next call.
  const Decision& Place(const Request& request, v1::ExpertTraffic& traffic);
  // Of the last request's misses.
  bool IsFetched(int id) const { return is_fetched_[id]; }
  void EndPass();

 private:
  struct Miss {
    int id;
    int rows;
  };

  void FindMisses(const Request& request, v1::ExpertTraffic& traffic);
  void BringIntoRam(const HostExpertStore::Layer& layer);
  bool IsFetchable(int id) const;
  void SortForFetching();
  const std::byte* SourceOf(int id, int bounce_slot) const;

  const Parts parts_;
  MissBalancer& balancer_;
  const CpuPrefetcher& prefetcher_;
  std::vector<Miss> misses_;  // Of the last request, with its fetches first.
  Decision decision_;
  // By id.
  std::vector<int32_t> counts_;  // Of the rows that chose it in this pass.
  std::vector<bool> is_fetched_;
};

}  // namespace yoke
