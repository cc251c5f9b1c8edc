// Launches kernels into one of two CUDA streams, and remembers the first failure.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <span>
#include <unordered_set>
#include <utility>

#include "common/base/op_limits.h"
#include "common/base/status.h"
#include "kernels/cuda/device_traits.h"

namespace yoke::cuda {

// How much of a multiprocessor's memory is its L1 cache. Two kernels run side by side on one only
// if they agree on that, so the kernels of a decode step leave the most to shared memory if they
// can.
enum class Cache : uint8_t { kLargest, kSmallest };

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  Cache cache = Cache::kLargest;  // The same in every launch of a kernel.
};

// From Hopper on, kernels use programmatic dependent launch (PDL): one starts while the one before
// it still runs, and loads its weights meanwhile. So every kernel calls AwaitPrevious() before it
// reads what that kernel writes, or writes anything, and AllowNext() only after that. It follows
// that a kernel may read what the kernel before the previous one wrote as soon as it starts.
class Launcher {
 public:
  Launcher(cudaStream_t stream, const DeviceTraits& traits);
  ~Launcher();
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  cudaStream_t stream() const { return streams_[index_].handle; }
  const DeviceTraits& traits() const { return traits_; }

  template <typename Args>
  void Launch(void (*kernel)(Args), const Grid& grid, Args args) {
    Launch(reinterpret_cast<const void*>(kernel), grid, &args);
  }

  void Copy(const void* from, void* to, int64_t bytes, cudaMemcpyKind kind);
  void Clear(void* device, int64_t bytes);

  // See Ops::ExpectWeights. The first kernel that takes them reads them ahead.
  void ExpectWeights(std::span<const std::byte> weights) { next_weights_ = weights; }
  std::span<const std::byte> TakeNextWeights() { return std::exchange(next_weights_, {}); }

  // Makes the next kernel start only when all earlier work is done.
  void ForbidOverlap() { streams_[index_].may_overlap = false; }

  // See Backend::UseStream and SignalOtherStream.
  void Use(int index) { index_ = index; }
  void SignalOther();

  // Records `result` if it is the first failure. Any thread may call these two.
  void Check(cudaError_t result, const char* action);
  absl::Status status() const;

 private:
  struct Stream {
    cudaStream_t handle = nullptr;
    bool may_overlap = false;
  };

  void Launch(const void* kernel, const Grid& grid, void* args);
  void Configure(const void* kernel, Cache cache);

  Stream streams_[kComputeStreams];
  int index_ = 0;
  cudaEvent_t reached_ = nullptr;
  DeviceTraits traits_;
  std::span<const std::byte> next_weights_;
  std::unordered_set<const void*> configured_;
  mutable std::mutex mutex_;
  absl::Status status_;  // Guarded by mutex_.
};

}  // namespace yoke::cuda
