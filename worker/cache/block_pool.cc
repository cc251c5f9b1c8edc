#include "worker/cache/block_pool.h"

#include <algorithm>

#include "proto/step.pb.h"
#include "worker/offload/expert_offload.h"

namespace yoke {

BlockPool::BlockPool(Backend& backend, std::byte* memory, int64_t block_bytes, int blocks,
                     SwapSpace swap_space)
    : backend_(backend),
      memory_(memory),
      block_bytes_(block_bytes),
      swap_space_(std::move(swap_space)),
      copy_stream_(backend.MakeCopyStream()),
      is_taken_(blocks) {}

bool BlockPool::SetTaken(int block, bool is_taken) {
  if (block_bytes_ == 0 || is_taken_[block] == is_taken) return false;
  is_taken_[block] = is_taken;
  if (offload_ == nullptr) return false;
  offload_->Reserve({Block(block), static_cast<size_t>(block_bytes_)}, is_taken);
  return true;
}

// Attention reads a page's stale values too, which must be finite, unlike an expert's bytes.
void BlockPool::Take(int block) {
  if (SetTaken(block, true)) backend_.Clear(Block(block), block_bytes_);
}

void BlockPool::Free(int block) { SetTaken(block, false); }

// Idle conversations leave at once for an expert cache's sake, and otherwise when the pool is full.
int64_t BlockPool::PrepareSwap(int64_t most_bytes) {
  const auto taken = static_cast<int>(std::ranges::count(is_taken_, true));
  if (offload_ == nullptr && taken <= std::ssize(is_taken_) / 2) return 0;
  return swap_space_.LockAhead(taken, most_bytes);
}

void BlockPool::Copy(const google::protobuf::RepeatedPtrField<internal::PageCopy>& copies) {
  using internal::PageCopy;
  if (block_bytes_ == 0) return;
  const PageCopy* swap_in = nullptr;
  for (const PageCopy& copy : copies) {
    const bool is_swap_out = copy.kind() == PageCopy::SWAP_OUT;
    if (swap_in != nullptr &&
        (!is_swap_out || copy.from() == swap_in->to() || copy.to() == swap_in->from())) {
      copy_stream_->Join();
      swap_in = nullptr;
    }
    Start(copy);
    if (copy.kind() == PageCopy::SWAP_IN) swap_in = &copy;
  }
  if (swap_in != nullptr) copy_stream_->Join();
}

void BlockPool::Start(const internal::PageCopy& copy) {
  using internal::PageCopy;
  switch (copy.kind()) {
    case PageCopy::SWAP_OUT:
      return backend_.CopyOut(Block(copy.from()), swap_space_.Block(copy.to()), block_bytes_);
    case PageCopy::EXPORT:
      return port_->Export(Block(copy.from()), copy.to());
    case PageCopy::EXPORT_SWAPPED:
      return port_->ExportSwapped(swap_space_.Block(copy.from()), copy.to());
    case PageCopy::IMPORT:
      SetTaken(copy.to(), true);
      return port_->Import(copy.from(), Block(copy.to()));
    case PageCopy::SWAP_IN: {
      SetTaken(copy.to(), true);
      const Fetch move = {swap_space_.Block(copy.from()), Block(copy.to())};
      return copy_stream_->Start({&move, 1}, block_bytes_);
    }
    default:
      SetTaken(copy.to(), true);
      return backend_.Copy(Block(copy.from()), Block(copy.to()), block_bytes_);
  }
}

}  // namespace yoke
