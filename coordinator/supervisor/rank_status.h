// How workers are run, and what is known of each.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace yoke {

// The features of NCCL that GPU ranks do without, since they are broken on some machines.
struct LinkWorkarounds {
  bool p2p_off = false;
  // The host buffers between cards then lie in /dev/shm, and do not come from the driver's cuMem
  // API.
  bool cumem_host_off = false;
};

class RemoteHosts;

// A host's end of the network that joins the hosts.
struct NetworkInterface {
  std::string name;     // As in "eth0".
  std::string address;  // Numeric.

  bool is_ipv6() const { return address.find(':') != std::string::npos; }
};

struct WorkerOptions {
  // If empty, yoke-worker beside the running executable.
  std::string program;
  // A worker fails if it sends nothing, not even a heartbeat, for this long.
  std::chrono::milliseconds silence_limit = std::chrono::seconds(60);
  // The ranks fail if they have work, but none loads a byte or ends a step for this long. Compiling
  // PTX and running under a sanitizer are both slow.
  std::chrono::milliseconds stall_limit = std::chrono::minutes(15);
  // Once the ranks are ready, these two hold as well.
  std::chrono::milliseconds serving_silence_limit = std::chrono::seconds(15);
  std::chrono::milliseconds step_limit = std::chrono::minutes(15);
  // The time in which ranks must connect and pass the test of their links, at each try.
  std::chrono::milliseconds link_limit = std::chrono::seconds(30);
  LinkWorkarounds workarounds;     // For the first try.
  bool skips_direct_path = false;  // GPU ranks exchange through NCCL alone.
  std::string mmproj_path;         // Of the vision encoder, if the plan takes images.
  int transfer_buffers_fd = -1;    // See DiskCache, if there is one.
  // The rows that chose each expert, layer after layer: those before these workers, asked for as
  // they start, and those that one of them has counted. Both may be empty. The supervisor's thread
  // makes the calls.
  std::function<std::vector<int64_t>()> earlier_expert_uses;
  std::function<void(const std::vector<int64_t>&)> on_expert_uses;
  // These two are set if the plan has several hosts.
  std::shared_ptr<RemoteHosts> hosts;
  NetworkInterface network;
};

// A mapping in a worker's address space.
struct PoolRange {
  std::string name;
  uint64_t address = 0;
  int64_t bytes = 0;
};

struct RankStatus {
  int pid = 0;  // 0 when the worker is not running, or runs on another host.
  bool ready = false;
  int64_t loaded_bytes = 0;
  int64_t total_bytes = 0;
  std::vector<PoolRange> pools;
  int64_t locked_bytes = 0;
  std::string absent_host;  // The name of the rank's host, while the ranks wait for it.
};

// As in "waiting for host 1 (box2 at 10.0.0.2)". Empty if no host is absent.
inline std::string DescribeAbsentHosts(const std::vector<RankStatus>& ranks) {
  std::string text;
  for (const RankStatus& rank : ranks) {
    if (text.ends_with(rank.absent_host)) continue;
    text += (text.empty() ? "waiting for " : " and ") + rank.absent_host;
  }
  return text;
}

inline std::pair<int64_t, int64_t> LoadedAndTotalBytes(const std::vector<RankStatus>& ranks) {
  std::pair<int64_t, int64_t> sums;
  for (const RankStatus& rank : ranks) {
    sums.first += rank.loaded_bytes;
    sums.second += rank.total_bytes;
  }
  return sums;
}

}  // namespace yoke
