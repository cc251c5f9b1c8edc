// The copies of KV pages and recurrent states that a step can carry.
#pragma once

#include "coordinator/prefix_cache/prefix_tree.h"
#include "proto/step.pb.h"

namespace yoke {

inline internal::PageCopy MakeCopy(internal::PageCopy::Kind kind, int from, int to) {
  internal::PageCopy copy;
  copy.set_kind(kind);
  copy.set_from(from);
  copy.set_to(to);
  return copy;
}

// At least one of the two must be in VRAM.
inline internal::PageCopy CopyBetween(Location from, Location to) {
  using internal::PageCopy;
  if (from.place == Place::kRam) return MakeCopy(PageCopy::SWAP_IN, from.index, to.index);
  return MakeCopy(to.place == Place::kRam ? PageCopy::SWAP_OUT : PageCopy::ON_DEVICE, from.index,
                  to.index);
}

// To a transfer buffer.
inline internal::PageCopy ExportCopy(Location from, int buffer) {
  using internal::PageCopy;
  return MakeCopy(from.place == Place::kRam ? PageCopy::EXPORT_SWAPPED : PageCopy::EXPORT,
                  from.index, buffer);
}

// From a transfer buffer to VRAM.
inline internal::PageCopy ImportCopy(int buffer, int to) {
  return MakeCopy(internal::PageCopy::IMPORT, buffer, to);
}

}  // namespace yoke
