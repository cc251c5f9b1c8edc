// The unused indices of a pool of slots, pages or checkpoints.
#pragma once

#include <numeric>
#include <vector>

namespace yoke {

// Taken from the back, so the lowest indices are used first and again, and the memory of the others
// is not touched until it is needed.
inline std::vector<int> FreeList(int count) {
  std::vector<int> list(count);
  std::iota(list.rbegin(), list.rend(), 0);
  return list;
}

inline int TakeFrom(std::vector<int>& list) {
  const int taken = list.back();
  list.pop_back();
  return taken;
}

}  // namespace yoke
