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
      conveyor_(backend.MakeConveyor()),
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

void SequenceStore::Copy(const google::protobuf::RepeatedPtrField<internal::PageCopy>& copies) {
  using internal::PageCopy;
  if (piece_bytes_ == 0) return;
  const PageCopy* arriving = nullptr;
  for (const PageCopy& copy : copies) {
    const bool leaves = copy.kind() == PageCopy::TO_PARKED;
    if (arriving != nullptr &&
        (!leaves || copy.from() == arriving->to() || copy.to() == arriving->from())) {
      conveyor_->Join();
      arriving = nullptr;
    }
    if (leaves) {
      backend_.CopyOut(Piece(copy.from()), parking_.Page(copy.to()), piece_bytes_);
      continue;
    }
    Hand(copy.to(), true);
    if (copy.kind() == PageCopy::FROM_PARKED) {
      const Fetch move = {parking_.Page(copy.from()), Piece(copy.to())};
      conveyor_->Start({&move, 1}, piece_bytes_);
      arriving = &copy;
    } else {
      backend_.Copy(Piece(copy.from()), Piece(copy.to()), piece_bytes_);
    }
  }
  if (arriving != nullptr) conveyor_->Join();
}

}  // namespace yoke
