// Copies a rank's shard of a KV page, or of a state, to and from the transfer buffers.
#pragma once

#include "common/model/portable_layout.h"
#include "kernels/backend.h"

namespace yoke {

// Every rank copies to or from the same buffer, each its own ranges of it.
class TransferPort {
 public:
  // `buffers` is the first buffer for blocks of this kind, and must outlive the port.
  TransferPort(Backend& backend, std::byte* buffers, const PortableBlock& layout, int rank)
      : backend_(backend),
        buffers_(buffers),
        buffer_bytes_(layout.bytes),
        shard_(layout.ranks[rank]) {}

  // These two take a block on the device, and are done with the buffer at the next fence.
  void Import(int buffer, std::byte* block) const;
  void Export(const std::byte* block, int buffer) const;
  // Takes a block in RAM. It waits for the stream, which may still be swapping the block out.
  void ExportSwapped(const std::byte* block, int buffer) const;

 private:
  std::byte* At(int buffer, const PortableRange& range) const {
    return buffers_ + buffer * buffer_bytes_ + range.portable_offset;
  }

  Backend& backend_;
  std::byte* buffers_;
  int64_t buffer_bytes_;
  PortableShard shard_;
};

}  // namespace yoke
