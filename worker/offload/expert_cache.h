// The expert cache's eviction policy: which expert has which slot in VRAM. The caller moves the
// bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kernels/miss_channel.h"

namespace yoke {

// An LFU with decay. Experts of all layers compete for the slots of their size, by how often rows
// chose them in the last few passes and in the last few hundred.
class ExpertCache {
 public:
  struct Expert {
    int64_t bytes = 0;     // 0 if it never enters a slot.
    float popularity = 0;  // The part of the rows that is expected to choose it.
  };

  struct Arena {
    std::byte* data = nullptr;
    int64_t bytes = 0;
    int least_slots = 0;  // Of each size. They must fit.
    int most_slots = 0;   // Of all sizes, beyond the least; 0 for no limit.
    // The KV cache's, which gives more slots until Reserve takes it.
    std::span<std::byte> kv_memory;
  };

  static constexpr int kEmpty = -1;
  static constexpr float kAnyScore = std::numeric_limits<float>::infinity();

  struct Admitted {
    int id = 0;
    std::byte* slot = nullptr;
    int victim = kEmpty;

    // For a device whose slot table, by id, is at `table`.
    SlotUpdate Update(const std::byte** table, const std::byte* from, int format) const {
      return {{from, slot}, table + id, table + (victim == kEmpty ? id : victim), format};
    }
  };

  // Each size gets slots in proportion to its number of experts. All start empty.
  ExpertCache(const Arena& arena, std::span<const Expert> experts);

  // Gives an expert a slot for good, outside the arena.
  void Pin(int id, std::byte* slot) { places_[id] = slot; }

  // Null if the expert is not in VRAM.
  std::byte* Find(int id) const { return places_[id]; }
  std::span<std::byte* const> places() const { return places_; }  // By id.
  float Score(int id) const { return recent_[id] + kSteadyWeight * steady_[id]; }

  // No expert that a layer uses or admits is evicted before the next layer.
  void BeginLayer();
  // `part` of the pass's rows chose the expert.
  void Use(int id, float part);
  // How many of the layer's experts, which have `bytes` each, Admit could take now.
  int Room(int64_t bytes) const;
  // Gives an absent expert an empty slot, or else that of one with a low score. Fails if there is
  // no room, or if that score is not below `most_score`.
  std::optional<Admitted> Admit(int id, float most_score = kAnyScore);
  // Keeps an expert that has a slot from being evicted by Admit, until as many calls of Release.
  void Hold(int id);
  void Release(int id);
  bool IsHeld(int id) const { return holds_[id] > 0; }
  void Evict(int id);
  void EndPass();

  // Empties the slots that reach into the first `bytes` of the arena.
  void Vacate(int64_t bytes);
  // Empties the slots that overlap a part of `kv_memory`, and keeps them so until it is given back.
  void Reserve(std::span<std::byte> memory, bool is_reserved);
  // Gives the empty slots to the best absent ones among `candidates`, and returns those, ascending.
  // Of equals, the earlier is better.
  std::vector<int> Refill(std::vector<int> candidates);

 private:
  static constexpr float kSteadyWeight = 1.5F;

  struct Slot {
    std::byte* data;
    int expert = kEmpty;
    int reservations = 0;
  };

  // The slots of one size: those in `kv_memory`, then those in the arena, each by address.
  struct SizeClass {
    int experts = 0;
    std::vector<Slot> slots;
    int kv_slots = 0;
    int reserved_slots = 0;
    size_t hand = 0;  // Where the next search for a victim starts.
    int held = 0;
    std::set<int> empty;  // Of those that are not reserved.
  };

  void AddSlots(std::span<std::byte> memory, int least_slots, int most_slots);
  void Occupy(SizeClass& size_class, int index, int id);
  int FindVictim(SizeClass& size_class, float most_score) const;

  std::byte* arena_;
  std::map<int64_t, SizeClass> size_classes_;
  std::vector<int> in_use_;  // Held for the layer.
  // By id.
  std::vector<int64_t> bytes_;
  std::vector<std::byte*> places_;
  std::vector<float> recent_, steady_;
  std::vector<int8_t> holds_;
};

}  // namespace yoke
