#include "worker/parking.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace yoke {
namespace {

constexpr int64_t kPieceBytes = 64 * kMib;

}  // namespace

Parking::Parking(Backend& backend, int64_t page_bytes, int pages)
    : backend_(backend),
      page_bytes_(page_bytes),
      pages_(pages),
      piece_pages_(static_cast<int>(DivideUp(kPieceBytes, std::max<int64_t>(page_bytes, 1)))),
      pieces_(DivideUp(pages, piece_pages_)) {}

std::byte* Parking::Page(int page) {
  const int first = page - page % piece_pages_;
  Buffer& piece = pieces_[page / piece_pages_];
  if (piece == nullptr) {
    const int64_t bytes = page_bytes_ * std::min(piece_pages_, pages_ - first);
    absl::StatusOr<Buffer> locked = backend_.AllocateHost(bytes);
    piece = locked.ok() ? *std::move(locked)
                        : Buffer(new std::byte[bytes], std::default_delete<std::byte[]>());
  }
  return piece.get() + (page - first) * page_bytes_;
}

}  // namespace yoke
