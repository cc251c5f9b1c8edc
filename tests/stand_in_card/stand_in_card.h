// Makes the GPU at hand look like another one, by wrapping CUDA's calls when a test is linked.
// Library: yoke_stand_in_card.
#pragma once

namespace yoke::testing {

struct CardDifferences {
  int multiprocessors = 0;  // 0 keeps the card's own, here and below.
  int shared_bytes = 0;
  // New streams really run on only so many multiprocessors. That takes CUDA 12.5.
  bool confines_streams = false;
  // As under WSL2, kernels find registered memory only at another address. They see a copy there,
  // from the time when it was registered.
  bool moves_registered_memory = false;
};

// In effect while it lives, for all threads. It must outlive the back ends that lock memory.
class StandInCard {
 public:
  explicit StandInCard(const CardDifferences& differences);
  StandInCard(const StandInCard&) = delete;
  StandInCard& operator=(const StandInCard&) = delete;
  ~StandInCard();

  // The ranges that have been registered at another address.
  static int moved_ranges();
};

}  // namespace yoke::testing
