#include "worker/parking.h"

#include <algorithm>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

constexpr int64_t kPieceBytes = 64 * kMib;

}  // namespace

absl::StatusOr<Parking> Parking::Map(HostPools& pools, const std::string& name, int64_t page_bytes,
                                     int pages, int node) {
  YOKE_CHECK(page_bytes % HostPools::kPageBytes == 0);
  ASSIGN_OR_RETURN(const HostPools::Pool pool, pools.Map(name, page_bytes * pages, node));
  return Parking(pools, pool.data, page_bytes, pages);
}

Parking::Parking(HostPools& pools, std::byte* memory, int64_t page_bytes, int pages)
    : pools_(pools),
      memory_(memory),
      page_bytes_(page_bytes),
      pages_(pages),
      piece_pages_(static_cast<int>(DivideUp(kPieceBytes, std::max<int64_t>(page_bytes, 1)))),
      is_piece_used_(DivideUp(pages, piece_pages_)) {}

std::byte* Parking::Page(int page) {
  if (!is_piece_used_[page / piece_pages_]) {
    is_piece_used_[page / piece_pages_] = true;
    const int first = page - page % piece_pages_;
    pools_.Lock(memory_ + first * page_bytes_,
                page_bytes_ * std::min(piece_pages_, pages_ - first));
  }
  return memory_ + page * page_bytes_;
}

}  // namespace yoke
