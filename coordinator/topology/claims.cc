#include "coordinator/topology/claims.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <fstream>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace yoke {
namespace {

// NVML can take seconds to wake each card.
constexpr std::chrono::seconds kLongestWait(15);
constexpr std::chrono::milliseconds kRetryInterval(10);

struct Attempt {
  FileDescriptor socket;
  int error = 0;
};

// Calls `bind` or `connect` on a new socket. Nothing is ever sent.
Attempt Try(int (*operation)(int, const sockaddr*, socklen_t), const std::string& name) {
  FileDescriptor descriptor(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = ("yoke/" + name).copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  if (descriptor.get() < 0 || operation(descriptor.get(), reinterpret_cast<sockaddr*>(&address),
                                        offsetof(sockaddr_un, sun_path) + 1 + length) != 0) {
    return {.error = errno};
  }
  return {.socket = std::move(descriptor)};
}

}  // namespace

Claims ClaimGpus(const std::vector<std::string>& uuids) {
  Claims claims;
  for (const std::string& uuid : uuids) {
    Attempt attempt = Try(bind, uuid);
    if (attempt.error == 0) claims.push_back(std::move(attempt.socket));
  }
  return claims;
}

bool IsClaimed(const std::string& uuid) { return Try(connect, uuid).error == 0; }

// The name is "yoke/ram1/NODE/BYTES/PROCESS/SERIAL", where 1 is the version of this form.
FileDescriptor ClaimRam(int node, int64_t bytes) {
  static std::atomic<int> serial = 0;
  return Try(bind, absl::StrCat("ram1/", node, "/", bytes, "/", getpid(), "/", serial++)).socket;
}

std::map<int, int64_t> ClaimedRam(const std::filesystem::path& root) {
  constexpr int64_t kMostBytes = int64_t{1} << 46;
  std::map<int, int64_t> sums;
  std::ifstream sockets(root / "proc/net/unix");
  for (std::string word; sockets >> word;) {
    if (!word.starts_with("@yoke/ram1/")) continue;
    const std::vector<std::string> parts = absl::StrSplit(word, '/');
    int node = 0;
    int64_t bytes = 0;
    if (parts.size() > 3 && absl::SimpleAtoi(parts[2], &node) &&
        absl::SimpleAtoi(parts[3], &bytes) && bytes > 0 && bytes < kMostBytes) {
      sums[node] += bytes;
    }
  }
  return sums;
}

FileDescriptor AwaitTurnToClaim() {
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (true) {
    Attempt attempt = Try(bind, "turn");
    if (attempt.error != EADDRINUSE || std::chrono::steady_clock::now() > deadline) {
      return std::move(attempt.socket);
    }
    std::this_thread::sleep_for(kRetryInterval);
  }
}

}  // namespace yoke
