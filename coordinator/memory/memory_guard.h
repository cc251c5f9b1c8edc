// Keeps one request from using up the process's memory.
//
// A failed allocation aborts the process if it happens in gRPC's core or on the engine's thread,
// and under a cgroup's limit it does not fail at all: the kernel kills. So a thread that works for
// a request is stopped early, while there is still a reserve for those.
#pragma once

#include <cstdint>
#include <new>
#include <system_error>

#include "absl/status/status.h"

namespace yoke {

inline constexpr char kOutOfMemory[] = "the server has no memory for this request just now";
inline constexpr char kNoThread[] = "the server cannot start a thread for this request just now";

// Call it before any thread starts. By default glibc gives threads arenas of their own, which never
// shrink, so what one large request has freed would be lost to the other threads for good.
void ShareOneHeap();

// Whether the process could take `bytes` more and keep its reserve, under its resource limits, its
// cgroups and the machine's RAM. A small amount always passes, without a system call.
bool HasSpareMemory(int64_t bytes);

// While it lives, this thread's `new` throws std::bad_alloc once the thread has grown by more than
// HasSpareMemory allows. The innermost MemoryGuard or Unguarded counts.
//
// The guarded code must be exception safe. Abseil's hash tables are not while they grow, so use the
// standard library's for whatever a request fills.
class MemoryGuard {
 public:
  MemoryGuard();
  MemoryGuard(const MemoryGuard&) = delete;
  MemoryGuard& operator=(const MemoryGuard&) = delete;
  ~MemoryGuard();

 private:
  const bool was_guarded_;
};

// Suspends the guard, for code that is not exception safe.
class Unguarded {
 public:
  Unguarded();
  Unguarded(const Unguarded&) = delete;
  Unguarded& operator=(const Unguarded&) = delete;
  ~Unguarded();

 private:
  const bool was_guarded_;
};

// Returns the Status or StatusOr of work(), which runs under a guard. If it lacks memory or a
// thread, the result is Unavailable.
template <typename Work>
auto Guarded(const Work& work) -> decltype(work()) {
  try {
    const MemoryGuard guard;
    return work();
  } catch (const std::bad_alloc&) {
    return absl::UnavailableError(kOutOfMemory);
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) throw;
    return absl::UnavailableError(kNoThread);
  }
}

}  // namespace yoke
