#include "worker/offload/expert_placer.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace yoke {

ExpertPlacer::ExpertPlacer(const Parts& parts)
    : parts_(parts),
      rows_(parts.store.ids()),
      counts_(parts.store.ids()),
      is_hosted_(parts.store.ids()) {}

void ExpertPlacer::Place(const Request& request, Placement* placements, Decision& decision,
                         v1::ExpertTraffic& traffic) {
  const HostExpertStore::Layer& layer = request.layer;
  FindMisses(request, traffic);
  const int fetches = ChooseFetches(request);
  // The CPU computes what the other stream is still fetching. Waiting for that could deadlock, on a
  // device that runs one kernel at a time.
  for (const int id : request.arriving) {
    if (rows_[id] == 0) continue;
    misses_.push_back(id);
    demands_.push_back({rows_[id]});
  }
  decision.fetched.assign(misses_.begin(), misses_.begin() + fetches);
  decision.hosted.assign(demands_.end() - (std::ssize(misses_) - fetches), demands_.end());
  for (const int id : std::span(misses_).subspan(fetches)) is_hosted_[id] = true;
  traffic.set_pcie_bytes(traffic.pcie_bytes() + fetches * layer.slot_bytes);

  int count = 0;
  for (const int id : decision.fetched) {
    // With two streams, only a request's first fetch can need a bounce buffer.
    const Fetch fetch = {SourceOf(id, request.stream + count), parts_.cache.Admit(id)};
    placements[count++] = {fetch, id - layer.first_id};
  }
  for (const int id : chosen_) {
    if (std::ranges::find(decision.fetched, id) != decision.fetched.end()) continue;
    std::byte* slot = is_hosted_[id] ? nullptr : parts_.cache.Find(id);
    placements[count++] = {{nullptr, slot}, id - layer.first_id};
  }
  decision.placements = count;
  for (Choice& choice : request.choices) {
    if (choice.expert >= 0 && !is_hosted_[layer.first_id + choice.expert]) choice.expert = -1;
  }
}

void ExpertPlacer::EndPass() {
  parts_.cache.EndPass();
  parts_.uses.Collect(counts_);
}

void ExpertPlacer::FindMisses(const Request& request, v1::ExpertTraffic& traffic) {
  const HostExpertStore::Layer& layer = request.layer;
  ExpertCache& cache = parts_.cache;
  for (const int id : chosen_) rows_[id] = 0;
  for (const int id : misses_) is_hosted_[id] = false;
  chosen_.clear();
  misses_.clear();
  demands_.clear();
  for (const Choice& choice : request.choices) {
    const int id = layer.first_id + choice.expert;
    if (choice.expert >= 0 && rows_[id]++ == 0) chosen_.push_back(id);
  }
  cache.BeginLayer(request.stream);
  for (const int id : chosen_) {
    // The second micro-batch adds no traffic for what the first has chosen.
    const bool is_new = std::exchange(counts_[id], counts_[id] + rows_[id]) == 0;
    const int expert = id - layer.first_id;
    if (expert < layer.held.begin || expert >= layer.held.end) continue;
    cache.Use(id, static_cast<float>(rows_[id]) / static_cast<float>(request.pass_rows));
    const bool hits = cache.Find(id) != nullptr;
    if (is_new) CountBytes(hits ? Tier::kVram : parts_.store.TierOf(id), layer.slot_bytes, traffic);
    if (!hits) misses_.push_back(id);
  }
}

// Puts first the best miss that is not page-locked, if it recurs so often that a slot is worth the
// copy through a bounce buffer.
bool ExpertPlacer::Promote(const HostExpertStore::Layer& layer) {
  constexpr float kRecurring = 0.25F;
  const auto merit = [&](int id) {
    return parts_.store.Locked(id) == nullptr ? parts_.cache.Score(id) : 0;
  };
  const auto best = std::ranges::max_element(misses_, {}, merit);
  if (best == misses_.end() || merit(*best) < kRecurring ||
      parts_.cache.Room(layer.slot_bytes) == 0)
    return false;
  std::rotate(misses_.begin(), best, best + 1);
  return true;
}

// Sorts the misses to fetch first: those with the most rows, those that the CPU has not prefetched,
// and those most likely to be needed again.
int ExpertPlacer::ChooseFetches(const Request& request) {
  const HostExpertStore::Layer& layer = request.layer;
  if (parts_.fetches_all) return static_cast<int>(misses_.size());
  const auto is_locked = [&](int id) { return parts_.store.Locked(id) != nullptr; };
  std::ranges::sort(misses_, std::greater(), [&](int id) {
    return std::tuple(is_locked(id), rows_[id], -request.prefetcher.PrefetchedBytes(id),
                      parts_.cache.Score(id));
  });
  // The copy into a bounce buffer needs the CPU.
  const int promoted = !request.busy_seconds && Promote(layer) ? 1 : 0;
  for (const int id : misses_) {
    demands_.push_back({rows_[id], static_cast<double>(request.prefetcher.PrefetchedBytes(id)) /
                                       static_cast<double>(layer.slot_bytes)});
  }
  const auto locked = static_cast<int>(std::ranges::count_if(misses_, is_locked));
  const int most = std::min(locked + promoted, parts_.cache.Room(layer.slot_bytes));
  return std::max(request.balancer.Split(demands_, most, layer.slot_bytes, request.rows,
                                         request.busy_seconds.value_or(0)),
                  promoted);
}

const std::byte* ExpertPlacer::SourceOf(int id, int bounce_slot) const {
  if (const std::byte* locked = parts_.store.Locked(id)) return locked;
  std::byte* copy = parts_.bounce_buffers[bounce_slot];
  parts_.store.Copy({&id, 1}, {&copy, 1});
  return copy;
}

}  // namespace yoke
