// A KV page and a recurrent state in a form that does not depend on the split, so that what one set
// of ranks has stored another can read.
#pragma once

#include <cstdint>
#include <vector>

#include "common/base/status.h"
#include "common/model/model_spec.h"
#include "common/model/transfer_buffers.h"

namespace yoke {

namespace v1 {
class Plan;
}

// Bytes that are contiguous both in a rank's own page or state and in the portable one.
struct PortableRange {
  int64_t own_offset = 0;
  int64_t portable_offset = 0;
  int64_t bytes = 0;
};

// Where several ranks hold the same bytes, all import them, and the first exports them.
struct PortableShard {
  std::vector<PortableRange> imports, exports;
};

// Of a page or of a state: the tensors of layer after layer, each with all of its heads, and no
// padding.
struct PortableBlock {
  std::vector<int64_t> tensor_bytes;
  int64_t bytes = 0;
  std::vector<PortableShard> ranks;
};

struct PortableLayout {
  PortableBlock page, state;

  TransferBuffers buffers() const { return {page.bytes, state.bytes}; }
};

// `plan` must give every weight an owner. Fails as LayOutRank does.
absl::StatusOr<PortableLayout> LayOutPortably(const ModelSpec& model, const v1::Plan& plan);

}  // namespace yoke
