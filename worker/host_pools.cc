#include "worker/host_pools.h"

#include <numaif.h>
#include <sys/resource.h>

#include <cerrno>
#include <climits>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/base/huge_pages.h"

namespace yoke {
namespace {

// Calls bind(mask, bits) for `node`. The warning names no node and no call, so that all are one.
template <typename Bind>
std::string BindTo(int node, const Bind& bind) {
  constexpr size_t kWordBits = sizeof(unsigned long) * CHAR_BIT;
  std::vector<unsigned long> mask(node / kWordBits + 1);
  mask.back() = 1UL << (node % kWordBits);
  // The kernel reads one bit fewer than it is told to.
  if (bind(mask.data(), mask.size() * kWordBits + 1) == 0) return "";
  const int error = errno;
  return absl::StrCat("memory is not bound to NUMA nodes, because mbind or set_mempolicy failed (",
                      std::generic_category().message(error),
                      error == EPERM ? "; a container needs CAP_SYS_NICE for them)" : ")");
}

bool ExceedsLockLimit(int64_t bytes) {
  rlimit limit = {};
  return getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && static_cast<rlim_t>(bytes) > limit.rlim_cur;
}

}  // namespace

std::string BindThreadMemory(int node) {
  return BindTo(node, [](const unsigned long* mask, size_t bits) {
    return set_mempolicy(MPOL_BIND, mask, bits);
  });
}

absl::StatusOr<HostPools::Pool> HostPools::Map(const std::string& name, int64_t bytes, int node) {
  if (bytes == 0) return Pool{name};
  bytes = RoundUp(bytes, kPageBytes);
  absl::StatusOr<Mapping> mapping = MapHugePages(bytes, true);
  if (!mapping.ok()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the ", name, " pool: ", mapping.status().message()));
  }
  std::byte* data = mappings_.emplace_back(*std::move(mapping)).get();

  const auto bind = [&](const unsigned long* mask, size_t bits) {
    return mbind(data, bytes, MPOL_BIND, mask, bits, 0);
  };
  const std::string warning = node < 0 ? "" : BindTo(node, bind);
  if (warn_ && !warning.empty()) warn_(warning);
  return pools_.emplace_back(Pool{name, data, bytes, node >= 0 && warning.empty()});
}

const std::byte* HostPools::Lock(std::byte* data, int64_t bytes) {
  if (was_refused_) return nullptr;
  bytes = RoundUp(bytes, kPageBytes);
  absl::StatusOr<Buffer> lock = backend_.PageLock(data, bytes);
  if (lock.ok()) {
    locked_bytes_ += bytes;
    return locks_.emplace_back(*std::move(lock)).get();
  }
  was_refused_ = true;
  if (warn_) {
    warn_(absl::StrFormat(
        "rank %d has page-locked %d MiB of its pools, and %s; the rest stays unlocked, which makes "
        "copies to the GPU slower%s",
        rank_, locked_bytes_ / kMib, lock.status().message(),
        ExceedsLockLimit(locked_bytes_ + bytes)
            ? ". A higher limit (ulimit -l, LimitMEMLOCK=) may help"
            : ""));
  }
  return nullptr;
}

}  // namespace yoke
