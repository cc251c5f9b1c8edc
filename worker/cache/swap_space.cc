#include "worker/cache/swap_space.h"

#include <sys/mman.h>

#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"

namespace yoke {
namespace {

constexpr int64_t kPieceBytes = 64 * kMib;
constexpr int kPiecesAhead = kMaxPromptCheckpoints;

}  // namespace

absl::StatusOr<SwapSpace> SwapSpace::Map(HostPools& pools, const std::string& name,
                                         int64_t block_bytes, int blocks, int node) {
  YOKE_CHECK(block_bytes % HostPools::kPageBytes == 0);
  ASSIGN_OR_RETURN(const HostPools::Pool pool, pools.Map(name, block_bytes * blocks, node));
  return SwapSpace(pools, pool.data, block_bytes, blocks);
}

SwapSpace::SwapSpace(HostPools& pools, std::byte* memory, int64_t block_bytes, int blocks)
    : pools_(pools),
      memory_(memory),
      block_bytes_(block_bytes),
      blocks_(blocks),
      piece_blocks_(static_cast<int>(DivideUp(kPieceBytes, std::max<int64_t>(block_bytes, 1)))),
      is_locked_(DivideUp(blocks, piece_blocks_)) {}

std::span<std::byte> SwapSpace::Piece(int piece) const {
  const int first = piece * piece_blocks_;
  return {memory_ + first * block_bytes_,
          static_cast<size_t>(block_bytes_ * std::min(piece_blocks_, blocks_ - first))};
}

void SwapSpace::FaultInAfter(int piece) {
  std::erase_if(faults_, [](const std::future<void>& fault) {
    return fault.wait_for(std::chrono::seconds(0)) != std::future_status::timeout;
  });
  const int end = std::min(piece + 1 + kPiecesAhead, static_cast<int>(is_locked_.size()));
  for (faulted_pieces_ = std::max(faulted_pieces_, piece + 1); faulted_pieces_ < end;) {
    faults_.push_back(std::async([bytes = Piece(faulted_pieces_++)] {
      madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE);  // Only a hint.
    }));
  }
}

int64_t SwapSpace::Lock(int piece) {
  if (is_locked_[piece]) return 0;
  is_locked_[piece] = true;
  const std::span<std::byte> bytes = Piece(piece);
  pools_.Lock(bytes.data(), std::ssize(bytes));
  FaultInAfter(piece);
  return std::ssize(bytes);
}

std::byte* SwapSpace::Block(int block) {
  used_blocks_ = std::max(used_blocks_, block + 1);
  Lock(block / piece_blocks_);
  return memory_ + block * block_bytes_;
}

int64_t SwapSpace::LockAhead(int blocks, int64_t most_bytes) {
  const int pieces = DivideUp(std::min(used_blocks_ + blocks, blocks_), piece_blocks_);
  int64_t bytes = 0;
  for (int piece = 0; piece < pieces && block_bytes_ > 0; ++piece) {
    if (bytes + piece_blocks_ * block_bytes_ <= most_bytes) bytes += Lock(piece);
  }
  return bytes;
}

}  // namespace yoke
