// A pool of equal blocks in a device's memory, with swap space in RAM. A block is a KV page, or a
// slot's recurrent state.
#pragma once

#include <memory>
#include <vector>

#include "google/protobuf/repeated_ptr_field.h"
#include "kernels/backend.h"
#include "worker/cache/swap_space.h"
#include "worker/cache/transfer_port.h"

namespace yoke {

namespace internal {
class PageCopy;
}

class ExpertOffload;

// The expert cache may use a block's memory from when it is freed until it is taken again.
class BlockPool {
 public:
  BlockPool(Backend& backend, std::byte* memory, int64_t block_bytes, int blocks,
            SwapSpace swap_space);

  std::byte* data() const { return memory_; }
  int64_t block_bytes() const { return block_bytes_; }

  // Call it before the first block is taken, if at all.
  void ShareWith(ExpertOffload* offload) { offload_ = offload; }
  // Call it before the first import or export.
  void Connect(TransferPort port) { port_ = std::make_unique<TransferPort>(std::move(port)); }

  // These two do nothing to a block that is taken already, or free.
  void Take(int block);
  void Free(int block);

  // Takes the targets. The result is that of one copy after the other, but a swap-out overlaps the
  // swap-in before it where they have no block in common.
  void Copy(const google::protobuf::RepeatedPtrField<internal::PageCopy>& copies);

  // Page-locks swap space for the blocks that are taken, if they are likely to be swapped out.
  // Returns the bytes, which are at most `most_bytes`.
  int64_t PrepareSwap(int64_t most_bytes);

 private:
  std::byte* Block(int number) const { return memory_ + number * block_bytes_; }
  // Takes the block from the expert cache, or gives it back. Returns whether that changed anything.
  bool SetTaken(int block, bool is_taken);
  void Start(const internal::PageCopy& copy);

  Backend& backend_;
  std::byte* memory_;
  int64_t block_bytes_;
  SwapSpace swap_space_;
  std::unique_ptr<CopyStream> copy_stream_;
  std::unique_ptr<TransferPort> port_;
  ExpertOffload* offload_ = nullptr;
  std::vector<bool> is_taken_;
};

}  // namespace yoke
