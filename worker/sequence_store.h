// Equal pieces of sequences in a device's memory: KV pages, or the states of slots.
#pragma once

#include <memory>
#include <vector>

#include "google/protobuf/repeated_ptr_field.h"
#include "kernels/backend.h"
#include "worker/parking.h"

namespace yoke {

namespace internal {
class PageCopy;
}

class ExpertTiers;

// Experts may use a piece's memory from when it is freed until it is taken again.
class SequenceStore {
 public:
  SequenceStore(Backend& backend, std::byte* memory, int64_t piece_bytes, int pieces,
                Parking parking);

  std::byte* data() const { return memory_; }
  int64_t piece_bytes() const { return piece_bytes_; }

  // Call it before the first piece is taken, if at all.
  void ShareWith(ExpertTiers* tiers) { tiers_ = tiers; }

  // These two do nothing to a piece that is taken already, or free.
  void Take(int piece);
  void Free(int piece);

  // Takes the targets. The result is that of one copy after the other, but a copy to RAM runs
  // beside the copy from RAM before it where they have no piece in common.
  void Copy(const google::protobuf::RepeatedPtrField<internal::PageCopy>& copies);

 private:
  std::byte* Piece(int number) const { return memory_ + number * piece_bytes_; }
  // Returns whether experts have gained or lost the piece.
  bool Hand(int piece, bool is_taken);

  Backend& backend_;
  std::byte* memory_;
  int64_t piece_bytes_;
  Parking parking_;
  std::unique_ptr<Conveyor> conveyor_;
  ExpertTiers* tiers_ = nullptr;
  std::vector<bool> is_taken_;
};

}  // namespace yoke
