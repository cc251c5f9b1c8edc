#include "worker/sequence_store.h"

#include "proto/step.pb.h"
#include "worker/tiers/tiers.h"

namespace yoke {

SequenceStore::SequenceStore(Backend& backend, std::byte* memory, int64_t piece_bytes, int pieces,
                             Parking parking)
    : backend_(backend),
      memory_(memory),
      piece_bytes_(piece_bytes),
      parking_(std::move(parking)),
      is_taken_(pieces) {}

bool SequenceStore::Hand(int piece, bool is_taken) {
  if (tiers_ == nullptr || piece_bytes_ == 0 || is_taken_[piece] == is_taken) return false;
  is_taken_[piece] = is_taken;
  tiers_->Reserve({Piece(piece), static_cast<size_t>(piece_bytes_)}, is_taken);
  return true;
}

// Attention reads a page's stale values too, which must be finite, unlike an expert's bytes.
void SequenceStore::Take(int piece) {
  if (Hand(piece, true)) backend_.Clear(Piece(piece), piece_bytes_);
}

void SequenceStore::Free(int piece) { Hand(piece, false); }

void SequenceStore::Copy(const internal::PageCopy& copy) {
  if (piece_bytes_ == 0) return;
  if (copy.kind() == internal::PageCopy::TO_PARKED) {
    return backend_.CopyOut(Piece(copy.from()), parking_.Page(copy.to()), piece_bytes_);
  }
  Hand(copy.to(), true);
  if (copy.kind() == internal::PageCopy::FROM_PARKED) {
    backend_.CopyIn(parking_.Page(copy.from()), Piece(copy.to()), piece_bytes_);
  } else {
    backend_.Copy(Piece(copy.from()), Piece(copy.to()), piece_bytes_);
  }
}

}  // namespace yoke
