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

// Makes two cards of one. From now on, the calling thread's new streams run only on part 0 or 1 of
// the multiprocessors, and it sees only those. Part 0 has `first_multiprocessors`, or else half.
// Returns false if CUDA is older than 12.5. Call it with the same number for both parts.
//
// The parts run at once, so their kernels may wait for each other. But while one waits, no thread
// may load a kernel or free memory, which wait for the whole card.
bool UsePartOfCard(int part, int first_multiprocessors = 0);

// The calling thread's, or -1.
int PartOfCard();

}  // namespace yoke::testing
