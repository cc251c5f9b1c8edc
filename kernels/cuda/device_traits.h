// What launch shapes depend on.
#pragma once

namespace yoke::cuda {

// The least that any card lets a block have: Turing's.
inline constexpr int kLeastSharedBytes = 64 * 1024;

struct DeviceTraits {
  int multiprocessors = 0;
  // The most that a block may ask for.
  int shared_bytes = 0;
  // The compute capability that the running code was compiled for, as in 86. It can be older than
  // the card's.
  int architecture = 0;
  // Whether that code has Hopper's wgmma, which only the target 90a allows.
  bool has_wgmma = false;

  // Whether a kernel starts while the one before it still runs (PDL).
  bool overlaps_kernels() const { return architecture >= 90; }
  // See read_ahead.cuh. It is half of the L2 cache of an RTX 2080 Ti or 3090.
  int read_ahead_bytes() const { return overlaps_kernels() ? 0 : 3 << 20; }
};

}  // namespace yoke::cuda
