// The host's end of a link of kernels/host_link.h.
#pragma once

#include <emmintrin.h>

#include <atomic>
#include <bit>
#include <optional>
#include <span>
#include <thread>
#include <type_traits>
#include <vector>

#include "kernels/host_link.h"

namespace yoke {

// The thread that serves a link must never call the device's back end: the driver may hold a lock
// for another thread until the device moves on, and the device waits for this one.
class LinkEnd {
 public:
  explicit LinkEnd(HostSignals& signals) : signals_(signals) {}

  // Spins until `is_done`. Returns false if the device gives up first, or the link is closed.
  template <typename IsDone>
  bool Await(const IsDone& is_done) const {
    constexpr int kPollsPerYield = 4096;
    for (int polls = 1; !is_done(); ++polls) {
      _mm_pause();
      if (polls < kPollsPerYield) continue;
      if (has_device_given_up() || std::atomic_ref(signals_.closed).load() != 0) return false;
      std::this_thread::yield();
      polls = 0;
    }
    return true;
  }

  // Awaits a word that the device posts, and zeroes it.
  template <typename T>
  std::optional<T> Take(T& word) const {
    using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    const std::atomic_ref posted(word);
    T value;
    if (!Await([&] { return std::bit_cast<Bits>(value = posted.load()) != 0; })) return {};
    posted.store({}, std::memory_order_relaxed);
    return value;
  }

  template <typename T>
  bool TakeAll(std::type_identity_t<std::span<T>> words, std::vector<T>& values) const {
    values.clear();
    for (T& word : words) {
      const std::optional<T> value = Take(word);
      if (!value) return false;
      values.push_back(*value);
    }
    return true;
  }

  void Finish(uint32_t request) const {
    std::atomic_ref(signals_.finished).store(request, std::memory_order_release);
  }

  // Any thread may call these. Closing ends every wait of either side, now and later.
  bool has_device_given_up() const { return std::atomic_ref(signals_.gave_up).load() != 0; }
  void Close() const { std::atomic_ref(signals_.closed).store(1); }

 private:
  HostSignals& signals_;
};

}  // namespace yoke
