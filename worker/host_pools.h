// A rank's large buffers in RAM. Each is a mapping of its own on huge pages, bound to one NUMA node
// wherever its contents come from.
#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "kernels/backend.h"

namespace yoke {

using Warn = std::function<void(const std::string&)>;

// Binds what the calling thread, and those that it starts, allocate from now on. Returns a warning,
// or nothing.
std::string BindThreadMemory(int node);

class HostPools {
 public:
  struct Pool {
    std::string name;
    std::byte* data = nullptr;
    int64_t bytes = 0;
    bool is_bound = false;
  };

  // `warn` may be null.
  HostPools(Backend& backend, int rank, Warn warn)
      : backend_(backend), rank_(rank), warn_(std::move(warn)) {}

  // Takes RAM only as its pages are touched. With a `node` of -1, or after a warning, the pool is
  // not bound.
  absl::StatusOr<Pool> Map(const std::string& name, int64_t bytes, int node);

  // Page-locks a range that starts at a page. Returns its address for ops (see
  // Backend::PageLock), or else null, with a warning.
  const std::byte* Lock(std::byte* data, int64_t bytes);

  const std::vector<Pool>& all() const { return pools_; }
  int64_t locked_bytes() const { return locked_bytes_; }

  static constexpr int64_t kPageBytes = 4096;

 private:
  Backend& backend_;
  int rank_;
  Warn warn_;
  std::vector<Pool> pools_;
  std::vector<Buffer> mappings_;
  std::vector<Buffer> locks_;  // Released before the mappings.
  std::atomic<int64_t> locked_bytes_ = 0;
  bool was_refused_ = false;
};

}  // namespace yoke
