// Numbers that are lent out and come back.
#pragma once

#include <numeric>
#include <vector>

namespace yoke {

// Taken from the back, so the lowest numbers are used first and again, and memory that the others
// stand for is not touched until it is needed.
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
