// Words the copies of KV pages and recurrent states for the ranks.
#pragma once

#include "coordinator/prefix_cache/prefix_tree.h"
#include "proto/step.pb.h"

namespace yoke {

// At least one of the two must be in VRAM.
inline internal::PageCopy CopyBetween(Location from, Location to) {
  internal::PageCopy copy;
  if (from.place == Place::kRam) copy.set_kind(internal::PageCopy::SWAP_IN);
  if (to.place == Place::kRam) copy.set_kind(internal::PageCopy::SWAP_OUT);
  copy.set_from(from.index);
  copy.set_to(to.index);
  return copy;
}

}  // namespace yoke
