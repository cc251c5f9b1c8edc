// Swap space in RAM for the KV pages, or the recurrent states, of idle conversations.
#pragma once

#include <string>
#include <vector>

#include "worker/host_pools.h"

namespace yoke {

// Page-locking is slow and takes the RAM from other programs, so it is done in pieces, each when it
// is first used.
class SwapSpace {
 public:
  // `pools` must outlive the result.
  static absl::StatusOr<SwapSpace> Map(HostPools& pools, const std::string& name,
                                       int64_t block_bytes, int blocks, int node);

  std::byte* Block(int block);

 private:
  SwapSpace(HostPools& pools, std::byte* memory, int64_t block_bytes, int blocks);

  HostPools& pools_;
  std::byte* memory_;
  int64_t block_bytes_;
  int blocks_;
  int piece_blocks_;
  std::vector<bool> is_piece_used_;
};

}  // namespace yoke
