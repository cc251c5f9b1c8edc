// Swap space in RAM for the KV pages, or the recurrent states, of idle conversations.
#pragma once

#include <future>
#include <span>
#include <string>
#include <vector>

#include "worker/host_pools.h"

namespace yoke {

// Page-locking is slow and takes the RAM from other programs, so it is done in pieces, each shortly
// before it is first used, or else then. Most of that time goes into page faults, which another
// thread takes for the next few pieces.
class SwapSpace {
 public:
  // `pools` must outlive the result.
  static absl::StatusOr<SwapSpace> Map(HostPools& pools, const std::string& name,
                                       int64_t block_bytes, int blocks, int node);

  std::byte* Block(int block);

  // Locks pieces for up to `blocks` beyond the last that has been used, as far as `most_bytes` go.
  // Returns the bytes.
  int64_t LockAhead(int blocks, int64_t most_bytes);

 private:
  SwapSpace(HostPools& pools, std::byte* memory, int64_t block_bytes, int blocks);

  std::span<std::byte> Piece(int piece) const;
  int64_t Lock(int piece);
  void FaultInAfter(int piece);

  HostPools& pools_;
  std::byte* memory_;
  int64_t block_bytes_;
  int blocks_;
  int piece_blocks_;
  int used_blocks_ = 0;          // Up to the last that has been used.
  std::vector<bool> is_locked_;  // By piece.
  int faulted_pieces_ = 0;
  std::vector<std::future<void>> faults_;  // Under way.
};

}  // namespace yoke
