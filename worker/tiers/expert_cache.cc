#include "worker/tiers/expert_cache.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/status.h"

namespace yoke {
namespace {

// The weight of one pass in each of the two averages.
constexpr float kRecentRate = 1.0F / 6;
constexpr float kSteadyRate = 1.0F / 300;
// Averages are cut off here, since arithmetic on subnormal floats is slow.
constexpr float kNegligible = 1e-20F;

// The worst of this many slots is nearly the worst of all, and is found while the GPU waits.
constexpr size_t kSampledSlots = 64;

}  // namespace

ExpertCache::ExpertCache(const Arena& arena, std::span<const Expert> experts)
    : arena_(arena.data), places_(experts.size()), recent_(experts.size()), users_(experts.size()) {
  for (const Expert& expert : experts) {
    bytes_.push_back(expert.bytes);
    steady_.push_back(expert.popularity);
    if (expert.bytes > 0) ++shelves_[expert.bytes].experts;
  }
  AddSlots({arena.data, static_cast<size_t>(arena.bytes)}, arena.least_slots, arena.most_slots);
  for (auto& [bytes, shelf] : shelves_) shelf.annex_slots = -static_cast<int>(shelf.slots.size());
  AddSlots(arena.annex, 0, arena.most_slots);
  for (auto& [bytes, shelf] : shelves_) {
    shelf.annex_slots += static_cast<int>(shelf.slots.size());
    std::ranges::rotate(shelf.slots, shelf.slots.end() - shelf.annex_slots);
  }
}

void ExpertCache::AddSlots(std::span<std::byte> memory, int least_slots, int most_slots) {
  int64_t count = 0;
  for (const auto& [bytes, shelf] : shelves_) count += std::ssize(shelf.slots);
  for (int64_t used_bytes = 0;; ++count) {
    std::pair<const int64_t, Shelf>* neediest = nullptr;
    double least_fill = 1;
    for (auto& entry : shelves_) {
      const auto& [bytes, shelf] = entry;
      const bool is_owed = std::ssize(shelf.slots) < std::min(least_slots, shelf.experts);
      const bool may_grow = most_slots == 0 || count < most_slots;
      const double fill = is_owed ? -1 : static_cast<double>(shelf.slots.size()) / shelf.experts;
      if (fill >= least_fill || used_bytes + bytes > std::ssize(memory) || !(is_owed || may_grow))
        continue;
      least_fill = fill;
      neediest = &entry;
    }
    if (neediest == nullptr) return;
    neediest->second.slots.push_back({memory.data() + used_bytes});
    used_bytes += neediest->first;
  }
}

void ExpertCache::BeginLayer(int queue) {
  queue_ = queue;
  for (const int id : in_use_[queue]) {
    if (--users_[id] == 0) --shelves_.at(bytes_[id]).in_use;
  }
  in_use_[queue].clear();
}

void ExpertCache::Use(int id, float part) {
  recent_[id] += kRecentRate * part;
  steady_[id] += kSteadyRate * part;
  if (places_[id] != nullptr && bytes_[id] > 0) MarkInUse(id);
}

void ExpertCache::MarkInUse(int id) {
  in_use_[queue_].push_back(id);
  if (users_[id]++ == 0) ++shelves_.at(bytes_[id]).in_use;
}

int ExpertCache::Room(int64_t bytes) const {
  const auto found = shelves_.find(bytes);
  if (found == shelves_.end()) return 0;
  const Shelf& shelf = found->second;
  return std::max(static_cast<int>(shelf.slots.size()) - shelf.reserved_slots - shelf.in_use, 0);
}

std::byte* ExpertCache::Admit(int id) {
  YOKE_CHECK(Room(bytes_[id]) > 0);
  Shelf& shelf = shelves_.at(bytes_[id]);
  Slot* victim = nullptr;
  float lowest = std::numeric_limits<float>::infinity();
  const size_t samples = std::min(kSampledSlots, shelf.slots.size());
  for (size_t seen = 0; seen < samples || victim == nullptr;) {
    Slot& slot = shelf.slots[shelf.hand];
    if (++shelf.hand == shelf.slots.size()) shelf.hand = 0;
    if (slot.reservations > 0) continue;
    ++seen;
    if (slot.expert != kEmpty && users_[slot.expert] > 0) continue;
    const float score = slot.expert == kEmpty ? -1 : Score(slot.expert);
    if (score >= lowest) continue;
    lowest = score;
    victim = &slot;
  }
  Occupy(*victim, id);
  MarkInUse(id);
  return victim->data;
}

void ExpertCache::Occupy(Slot& slot, int id) {
  if (slot.expert != kEmpty) places_[slot.expert] = nullptr;
  slot.expert = id;
  if (id != kEmpty) places_[id] = slot.data;
}

void ExpertCache::EndPass() {
  BeginLayer(1);  // The second queue may not ask again for a long time.
  for (float& average : recent_) average = std::max(average * (1 - kRecentRate), kNegligible);
  for (float& average : steady_) average = std::max(average * (1 - kSteadyRate), kNegligible);
}

void ExpertCache::Vacate(int64_t bytes) {
  for (auto& [size, shelf] : shelves_) {
    for (Slot& slot : std::span(shelf.slots).subspan(shelf.annex_slots)) {
      if (slot.data < arena_ + bytes) Occupy(slot, kEmpty);
    }
  }
}

void ExpertCache::Reserve(std::span<std::byte> memory, bool is_reserved) {
  for (auto& [bytes, shelf] : shelves_) {
    const std::span<Slot> annex = std::span(shelf.slots).first(shelf.annex_slots);
    auto slot = std::ranges::partition_point(
        annex, [&, size = bytes](const Slot& each) { return each.data + size <= memory.data(); });
    for (; slot != annex.end() && slot->data < memory.data() + memory.size(); ++slot) {
      shelf.reserved_slots -= slot->reservations > 0 ? 1 : 0;
      slot->reservations += is_reserved ? 1 : -1;
      shelf.reserved_slots += slot->reservations > 0 ? 1 : 0;
      Occupy(*slot, kEmpty);
    }
  }
}

// The best go to the end of the arena, which is lent last.
std::vector<int> ExpertCache::Refill(std::vector<int> candidates) {
  std::erase_if(candidates, [&](int id) { return places_[id] != nullptr; });
  std::ranges::stable_sort(candidates, std::greater(), [&](int id) { return Score(id); });
  std::vector<int> admitted;
  for (auto& [bytes, shelf] : shelves_) {
    auto slot = shelf.slots.rbegin();
    for (const int id : candidates) {
      if (bytes_[id] != bytes) continue;
      while (slot != shelf.slots.rend() && (slot->expert != kEmpty || slot->reservations > 0))
        ++slot;
      if (slot == shelf.slots.rend()) break;
      Occupy(*slot, id);
      admitted.push_back(id);
    }
  }
  std::ranges::sort(admitted);
  return admitted;
}

}  // namespace yoke
