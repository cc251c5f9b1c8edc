// Decides where each expert of a miss request is computed: in its slot in VRAM, in a slot that it
// is fetched into, or on the CPU.
#pragma once

#include <optional>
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
    const HostExpertStore& store;
    ExpertCache& cache;
    ExpertUses& uses;
    bool fetches_all = false;
    Slots bounce_buffers;  // For fetches of experts that are not page-locked.
  };

  struct Request {
    const HostExpertStore::Layer& layer;
    std::span<Choice> choices;  // Those that the CPU is not to compute become -1.
    int rows = 0;
    int pass_rows = 0;
    int stream = 0;
    MissBalancer& balancer;
    const CpuPrefetcher& prefetcher;
    // If the CPU is at work for the other stream, for how much longer.
    std::optional<double> busy_seconds;
    std::span<const int> arriving;  // What the other stream is still fetching.
  };

  struct Decision {
    int placements = 0;
    std::vector<int> fetched;                // The ids of the first placements.
    std::vector<MissBalancer::Miss> hosted;  // What the CPU is to compute.
  };

  explicit ExpertPlacer(const Parts& parts);

  // Fills `placements` and `decision`, and adds to `traffic`.
  void Place(const Request& request, Placement* placements, Decision& decision,
             v1::ExpertTraffic& traffic);
  void EndPass();

 private:
  void FindMisses(const Request& request, v1::ExpertTraffic& traffic);
  bool Promote(const HostExpertStore::Layer& layer);
  int ChooseFetches(const Request& request);
  const std::byte* SourceOf(int id, int bounce_slot) const;

  const Parts parts_;
  // Of the last request.
  std::vector<int> chosen_, misses_;
  std::vector<MissBalancer::Miss> demands_;  // Of those misses, unless all must be fetched.
  // By id.
  std::vector<int32_t> rows_;    // That chose it in the last request,
  std::vector<int32_t> counts_;  // and in this pass.
  std::vector<bool> is_hosted_;  // Whether the last request left it to the CPU.
};

}  // namespace yoke
