// The memory through which KV pages and states pass between the ranks and the disk. The coordinator
// and all workers map it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "common/base/arithmetic.h"

namespace yoke {

// Buffers for pages, then one for a checkpoint's page, and right behind it one for its state. Each
// holds the whole model's part, as PortableLayout arranges it.
struct TransferBuffers {
  // Enough to keep a disk busy for the few steps that an import holds its buffers.
  int pages() const {
    return static_cast<int>(std::clamp<int64_t>(128 * kMib / (page_bytes + 1), 4, 256));
  }
  int checkpoint_page() const { return pages(); }

  int64_t PageOffset(int buffer) const { return buffer * page_bytes; }
  int64_t state_offset() const { return PageOffset(checkpoint_page() + 1); }
  int64_t bytes() const { return state_offset() + state_bytes; }

  int64_t page_bytes = 0;
  int64_t state_bytes = 0;
};

}  // namespace yoke
