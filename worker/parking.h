// Room in RAM for the KV pages of idle conversations.
#pragma once

#include <vector>

#include "kernels/backend.h"

namespace yoke {

// Page-locking is slow and takes the RAM from other programs, so it is done in pieces, each when it
// is first used. A piece that cannot be locked is ordinary memory, from which copies are slower.
class Parking {
 public:
  Parking(Backend& backend, int64_t page_bytes, int pages);

  std::byte* Page(int page);

 private:
  Backend& backend_;
  int64_t page_bytes_;
  int pages_;
  int piece_pages_;
  std::vector<Buffer> pieces_;
};

}  // namespace yoke
