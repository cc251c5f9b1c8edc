#include "worker/offload/expert_cache.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

// The weight of one pass in each of the two averages.
constexpr float kRecentRate = 1.0F / 6;
constexpr float kSteadyRate = 1.0F / 300;
// Averages are cut off here, since arithmetic on subnormal floats is slow.
constexpr float kNegligible = 1e-20F;

// Sampled eviction: the worst of this many slots is nearly the worst of all.
constexpr size_t kSampledSlots = 64;

}  // namespace

ExpertCache::ExpertCache(const Arena& arena, std::span<const Expert> experts)
    : arena_(arena.data), places_(experts.size()), recent_(experts.size()), holds_(experts.size()) {
  for (const Expert& expert : experts) {
    bytes_.push_back(expert.bytes);
    steady_.push_back(expert.popularity);
    if (expert.bytes > 0) ++size_classes_[expert.bytes].experts;
  }
  AddSlots({arena.data, static_cast<size_t>(arena.bytes)}, arena.least_slots, arena.most_slots);
  for (auto& [bytes, size_class] : size_classes_)
    size_class.kv_slots = -static_cast<int>(size_class.slots.size());
  AddSlots(arena.kv_memory, 0, arena.most_slots);
  for (auto& [bytes, size_class] : size_classes_) {
    size_class.kv_slots += static_cast<int>(size_class.slots.size());
    std::ranges::rotate(size_class.slots, size_class.slots.end() - size_class.kv_slots);
    for (int slot = 0; slot < std::ssize(size_class.slots); ++slot) size_class.empty.insert(slot);
  }
}

void ExpertCache::AddSlots(std::span<std::byte> memory, int least_slots, int most_slots) {
  int64_t count = 0;
  for (const auto& [bytes, size_class] : size_classes_) count += std::ssize(size_class.slots);
  for (int64_t used_bytes = 0;; ++count) {
    std::pair<const int64_t, SizeClass>* neediest = nullptr;
    double least_fill = 1;
    for (auto& entry : size_classes_) {
      const auto& [bytes, size_class] = entry;
      const bool is_owed = std::ssize(size_class.slots) < std::min(least_slots, size_class.experts);
      const bool may_grow = most_slots == 0 || count < most_slots;
      const double fill =
          is_owed ? -1 : static_cast<double>(size_class.slots.size()) / size_class.experts;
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

void ExpertCache::BeginLayer() {
  for (const int id : in_use_) Release(id);
  in_use_.clear();
}

void ExpertCache::Use(int id, float part) {
  recent_[id] += kRecentRate * part;
  steady_[id] += kSteadyRate * part;
  if (places_[id] != nullptr && bytes_[id] > 0) Hold(in_use_.emplace_back(id));
}

void ExpertCache::Hold(int id) {
  if (holds_[id]++ == 0) ++size_classes_.at(bytes_[id]).held;
}

void ExpertCache::Release(int id) {
  if (--holds_[id] == 0) --size_classes_.at(bytes_[id]).held;
}

int ExpertCache::Room(int64_t bytes) const {
  const auto found = size_classes_.find(bytes);
  if (found == size_classes_.end()) return 0;
  const SizeClass& size_class = found->second;
  return static_cast<int>(size_class.slots.size()) - size_class.reserved_slots - size_class.held;
}

// There must be room. The end of the arena is filled first, since it is lent last.
int ExpertCache::FindVictim(SizeClass& size_class, float most_score) const {
  if (!size_class.empty.empty()) return *size_class.empty.rbegin();
  int victim = kEmpty;
  float lowest = kAnyScore;
  const size_t samples = std::min(kSampledSlots, size_class.slots.size());
  for (size_t seen = 0; seen < samples || victim == kEmpty;) {
    const size_t index = size_class.hand;
    if (++size_class.hand == size_class.slots.size()) size_class.hand = 0;
    const Slot& slot = size_class.slots[index];
    if (slot.reservations > 0) continue;
    ++seen;
    if (holds_[slot.expert] > 0 || Score(slot.expert) >= lowest) continue;
    lowest = Score(slot.expert);
    victim = static_cast<int>(index);
  }
  return lowest < most_score ? victim : kEmpty;
}

std::optional<ExpertCache::Admitted> ExpertCache::Admit(int id, float most_score) {
  if (Room(bytes_[id]) == 0) return std::nullopt;
  SizeClass& size_class = size_classes_.at(bytes_[id]);
  const int slot = FindVictim(size_class, most_score);
  if (slot == kEmpty) return std::nullopt;
  const Admitted admitted = {id, size_class.slots[slot].data, size_class.slots[slot].expert};
  Occupy(size_class, slot, id);
  Hold(in_use_.emplace_back(id));
  return admitted;
}

void ExpertCache::Evict(int id) {
  SizeClass& size_class = size_classes_.at(bytes_[id]);
  const auto slot = std::ranges::find(size_class.slots, id, &Slot::expert);
  Occupy(size_class, static_cast<int>(slot - size_class.slots.begin()), kEmpty);
}

void ExpertCache::Occupy(SizeClass& size_class, int index, int id) {
  Slot& slot = size_class.slots[index];
  if (slot.expert != kEmpty) places_[slot.expert] = nullptr;
  slot.expert = id;
  if (id != kEmpty) places_[id] = slot.data;
  if (id == kEmpty && slot.reservations == 0) {
    size_class.empty.insert(index);
  } else {
    size_class.empty.erase(index);
  }
}

void ExpertCache::EndPass() {
  BeginLayer();
  for (float& average : recent_) average = std::max(average * (1 - kRecentRate), kNegligible);
  for (float& average : steady_) average = std::max(average * (1 - kSteadyRate), kNegligible);
}

void ExpertCache::Vacate(int64_t bytes) {
  for (auto& [size, size_class] : size_classes_) {
    for (int slot = size_class.kv_slots; slot < std::ssize(size_class.slots); ++slot) {
      if (size_class.slots[slot].data < arena_ + bytes) Occupy(size_class, slot, kEmpty);
    }
  }
}

void ExpertCache::Reserve(std::span<std::byte> memory, bool is_reserved) {
  for (auto& [bytes, size_class] : size_classes_) {
    const std::span<Slot> kv_memory = std::span(size_class.slots).first(size_class.kv_slots);
    auto slot = std::ranges::partition_point(kv_memory, [&, size = bytes](const Slot& each) {
      return each.data + size <= memory.data();
    });
    for (; slot != kv_memory.end() && slot->data < memory.data() + memory.size(); ++slot) {
      size_class.reserved_slots -= slot->reservations > 0 ? 1 : 0;
      slot->reservations += is_reserved ? 1 : -1;
      size_class.reserved_slots += slot->reservations > 0 ? 1 : 0;
      Occupy(size_class, static_cast<int>(slot - kv_memory.begin()), kEmpty);
    }
  }
}

std::vector<int> ExpertCache::Refill(std::vector<int> candidates) {
  std::erase_if(candidates, [&](int id) { return places_[id] != nullptr; });
  std::ranges::stable_sort(candidates, std::greater(), [&](int id) { return Score(id); });
  std::vector<int> admitted;
  for (auto& [bytes, size_class] : size_classes_) {
    for (const int id : candidates) {
      if (bytes_[id] != bytes || size_class.empty.empty()) continue;
      Occupy(size_class, *size_class.empty.rbegin(), id);
      admitted.push_back(id);
    }
  }
  std::ranges::sort(admitted);
  return admitted;
}

}  // namespace yoke
