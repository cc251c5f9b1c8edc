#include "worker/cache/transfer_port.h"

#include <cstring>

namespace yoke {

void TransferPort::Import(int buffer, std::byte* block) const {
  for (const PortableRange& range : shard_.imports) {
    backend_.CopyIn(At(buffer, range), block + range.own_offset, range.bytes);
  }
}

void TransferPort::Export(const std::byte* block, int buffer) const {
  for (const PortableRange& range : shard_.exports) {
    backend_.CopyOut(block + range.own_offset, At(buffer, range), range.bytes);
  }
}

void TransferPort::ExportSwapped(const std::byte* block, int buffer) const {
  // A failure shows again at the step's fence, and then nothing is written to disk.
  if (!backend_.Finish().ok()) return;
  for (const PortableRange& range : shard_.exports) {
    std::memcpy(At(buffer, range), block + range.own_offset, range.bytes);
  }
}

}  // namespace yoke
