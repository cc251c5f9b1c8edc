#include "worker/cache/swap_space.h"

#include <algorithm>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

constexpr int64_t kPieceBytes = 64 * kMib;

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
      is_piece_used_(DivideUp(blocks, piece_blocks_)) {}

std::byte* SwapSpace::Block(int block) {
  if (!is_piece_used_[block / piece_blocks_]) {
    is_piece_used_[block / piece_blocks_] = true;
    const int first = block - block % piece_blocks_;
    pools_.Lock(memory_ + first * block_bytes_,
                block_bytes_ * std::min(piece_blocks_, blocks_ - first));
  }
  return memory_ + block * block_bytes_;
}

}  // namespace yoke
