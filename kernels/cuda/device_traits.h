// What launch shapes depend on.
#pragma once

namespace yoke::cuda {

struct DeviceTraits {
  int multiprocessors = 0;
  // The most that a block may ask for.
  int shared_bytes = 0;
  // The compute capability that the running code was compiled for, as in 86. It can be older than
  // the card's.
  int architecture = 0;

  // Whether a kernel starts while the one before it still runs.
  bool overlaps_kernels() const { return architecture >= 90; }
};

}  // namespace yoke::cuda
