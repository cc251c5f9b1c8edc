#include "worker/offload/expert_placer.h"

#include <algorithm>
#include <tuple>

namespace yoke {

ExpertPlacer::ExpertPlacer(const Parts& parts, MissBalancer& balancer,
                           const CpuPrefetcher& prefetcher)
    : parts_(parts),
      balancer_(balancer),
      prefetcher_(prefetcher),
      counts_(parts.store.ids()),
      is_fetched_(parts.store.ids()) {}

const ExpertPlacer::Decision& ExpertPlacer::Place(const Request& request,
                                                  v1::ExpertTraffic& traffic) {
  const HostExpertStore::Layer& layer = request.layer;
  FindMisses(request, traffic);
  if (parts_.store.lacks_ram() && !request.is_read_ahead) BringIntoRam(layer);
  const bool splits = request.fetches != nullptr && !parts_.fetches_all;
  if (splits) SortForFetching();
  std::vector<MissBalancer::Miss>& hosted = decision_.hosted;
  hosted.clear();
  for (const auto [id, rows] : misses_) {
    hosted.push_back({rows, static_cast<double>(prefetcher_.PrefetchedBytes(id)) /
                                static_cast<double>(layer.slot_bytes)});
  }

  int& fetches = decision_.fetches = parts_.fetches_all ? static_cast<int>(misses_.size()) : 0;
  if (splits) {
    const auto fetchable = static_cast<int>(
        std::ranges::count_if(misses_, [&](const Miss& miss) { return IsFetchable(miss.id); }));
    fetches = balancer_.Split(hosted, std::min(fetchable, parts_.cache.Room(layer.slot_bytes)),
                              layer.slot_bytes, request.rows);
  }
  hosted.erase(hosted.begin(), hosted.begin() + fetches);
  for (int i = 0; i < fetches; ++i) {
    const int id = misses_[i].id;
    const std::optional<ExpertCache::Admitted> admitted = parts_.cache.Admit(id);
    YOKE_CHECK(admitted.has_value());
    request.fetches[i] = admitted->Update(parts_.table, SourceOf(id, i), layer.format);
    is_fetched_[id] = true;
  }
  traffic.set_pcie_bytes(traffic.pcie_bytes() + fetches * layer.slot_bytes);
  return decision_;
}

void ExpertPlacer::EndPass() {
  parts_.cache.EndPass();
  parts_.uses.Collect(counts_);
}

void ExpertPlacer::FindMisses(const Request& request, v1::ExpertTraffic& traffic) {
  const HostExpertStore::Layer& layer = request.layer;
  misses_.clear();
  parts_.cache.BeginLayer();
  for (const ExpertCount chosen : request.chosen) {
    const auto expert = static_cast<int>(chosen.expert);
    const auto rows = static_cast<int>(chosen.count);
    const int id = layer.first_id + expert;
    counts_[id] += rows;
    if (expert < layer.held.begin || expert >= layer.held.end) continue;
    parts_.cache.Use(id, static_cast<float>(rows) / static_cast<float>(request.rows));
    CountBytes(chosen.is_missed ? parts_.store.TierOf(id) : Tier::kVram, layer.slot_bytes, traffic);
    if (!chosen.is_missed) continue;
    misses_.push_back({id, rows});
    is_fetched_[id] = false;
  }
}

// The pools are a cache of the file, by the same scores as VRAM's. An expert that is held may be on
// its way to the device. A miss that finds no victim is computed from the file's mapping.
void ExpertPlacer::BringIntoRam(const HostExpertStore::Layer& layer) {
  HostExpertStore& store = parts_.store;
  const ExpertCache& cache = parts_.cache;
  std::vector<int> ids;
  for (const Miss& miss : misses_) {
    if (store.TierOf(miss.id) == Tier::kFile && !cache.IsHeld(miss.id)) ids.push_back(miss.id);
  }
  if (ids.empty()) return;
  std::vector<int> victims;
  for (int id = layer.first_id + layer.held.begin; id < layer.first_id + layer.held.end; ++id) {
    const bool is_pooled = store.TierOf(id) == Tier::kHot || store.TierOf(id) == Tier::kCold;
    if (is_pooled && !cache.IsHeld(id) && std::ranges::count(misses_, id, &Miss::id) == 0) {
      victims.push_back(id);
    }
  }
  ids.resize(std::min(ids.size(), victims.size()));
  std::ranges::partial_sort(victims, victims.begin() + std::ssize(ids), {},
                            [&](int id) { return cache.Score(id); });
  store.Replace(std::span(victims).first(ids.size()), ids);
}

// A miss that has a slot is still on its way there.
bool ExpertPlacer::IsFetchable(int id) const {
  return parts_.store.Locked(id) != nullptr && parts_.cache.Find(id) == nullptr;
}

// First come the misses with the most rows, those that the CPU has not prefetched, and those most
// likely to be needed again.
void ExpertPlacer::SortForFetching() {
  std::ranges::sort(misses_, std::greater(), [&](const Miss& miss) {
    return std::tuple(IsFetchable(miss.id), miss.rows, -prefetcher_.PrefetchedBytes(miss.id),
                      parts_.cache.Score(miss.id));
  });
}

const std::byte* ExpertPlacer::SourceOf(int id, int bounce_slot) const {
  if (const std::byte* locked = parts_.store.Locked(id)) return locked;
  std::byte* copy = parts_.bounce_buffers[bounce_slot];
  parts_.store.Copy({&id, 1}, {&copy, 1});
  return copy;
}

}  // namespace yoke
