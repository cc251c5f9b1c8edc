// Room in RAM for the KV pages, or the states, of idle conversations.
#pragma once

#include <string>
#include <vector>

#include "worker/host_pools.h"

namespace yoke {

// Page-locking is slow and takes the RAM from other programs, so it is done in pieces, each when it
// is first used.
class Parking {
 public:
  // `pools` must outlive the result.
  static absl::StatusOr<Parking> Map(HostPools& pools, const std::string& name, int64_t page_bytes,
                                     int pages, int node);

  std::byte* Page(int page);

 private:
  Parking(HostPools& pools, std::byte* memory, int64_t page_bytes, int pages);

  HostPools& pools_;
  std::byte* memory_;
  int64_t page_bytes_;
  int pages_;
  int piece_pages_;
  std::vector<bool> is_piece_used_;
};

}  // namespace yoke
