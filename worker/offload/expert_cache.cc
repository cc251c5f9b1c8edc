#include "worker/offload/expert_cache.h"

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

// Sampled eviction: the worst of this many slots is nearly the worst of all, and the GPU is
// waiting.
constexpr size_t kSampledSlots = 64;

}  // namespace

ExpertCache::ExpertCache(const Arena& arena, std::span<const Expert> experts)
    : arena_(arena.data), places_(experts.size()), recent_(experts.size()), users_(experts.size()) {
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

void ExpertCache::BeginLayer(int stream) {
  stream_ = stream;
  for (const int id : in_use_[stream]) {
    if (--users_[id] == 0) --size_classes_.at(bytes_[id]).in_use;
  }
  in_use_[stream].clear();
}

void ExpertCache::Use(int id, float part) {
  recent_[id] += kRecentRate * part;
  steady_[id] += kSteadyRate * part;
  if (places_[id] != nullptr && bytes_[id] > 0) MarkInUse(id);
}

void ExpertCache::MarkInUse(int id) {
  in_use_[stream_].push_back(id);
  if (users_[id]++ == 0) ++size_classes_.at(bytes_[id]).in_use;
}

int ExpertCache::Room(int64_t bytes) const {
  const auto found = size_classes_.find(bytes);
  if (found == size_classes_.end()) return 0;
  const SizeClass& size_class = found->second;
  return std::max(
      static_cast<int>(size_class.slots.size()) - size_class.reserved_slots - size_class.in_use, 0);
}

std::byte* ExpertCache::Admit(int id) {
  YOKE_CHECK(Room(bytes_[id]) > 0);
  SizeClass& size_class = size_classes_.at(bytes_[id]);
  Slot* victim = nullptr;
  float lowest = std::numeric_limits<float>::infinity();
  const size_t samples = std::min(kSampledSlots, size_class.slots.size());
  for (size_t seen = 0; seen < samples || victim == nullptr;) {
    Slot& slot = size_class.slots[size_class.hand];
    if (++size_class.hand == size_class.slots.size()) size_class.hand = 0;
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
  BeginLayer(1);  // The second stream may not run again for a long time.
  for (float& average : recent_) average = std::max(average * (1 - kRecentRate), kNegligible);
  for (float& average : steady_) average = std::max(average * (1 - kSteadyRate), kNegligible);
}

void ExpertCache::Vacate(int64_t bytes) {
  for (auto& [size, size_class] : size_classes_) {
    for (Slot& slot : std::span(size_class.slots).subspan(size_class.kv_slots)) {
      if (slot.data < arena_ + bytes) Occupy(slot, kEmpty);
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
      Occupy(*slot, kEmpty);
    }
  }
}

// The best go to the end of the arena, which is lent last.
std::vector<int> ExpertCache::Refill(std::vector<int> candidates) {
  std::erase_if(candidates, [&](int id) { return places_[id] != nullptr; });
  std::ranges::stable_sort(candidates, std::greater(), [&](int id) { return Score(id); });
  std::vector<int> admitted;
  for (auto& [bytes, size_class] : size_classes_) {
    auto slot = size_class.slots.rbegin();
    for (const int id : candidates) {
      if (bytes_[id] != bytes) continue;
      while (slot != size_class.slots.rend() && (slot->expert != kEmpty || slot->reservations > 0))
        ++slot;
      if (slot == size_class.slots.rend()) break;
      Occupy(*slot, id);
      admitted.push_back(id);
    }
  }
  std::ranges::sort(admitted);
  return admitted;
}

}  // namespace yoke
