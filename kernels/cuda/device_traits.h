// What launch shapes depend on.
#pragma once

#include <cstdlib>

namespace yoke::cuda {

struct DeviceTraits {
  int multiprocessors = 0;
  // The most that a block may ask for.
  int shared_bytes = 0;
  // The compute capability that the running code was compiled for, as in 86. It can be older than
  // the card's.
  int architecture = 0;
};

inline int Tune(const char* name, int fallback) {  // TUNE
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

}  // namespace yoke::cuda
