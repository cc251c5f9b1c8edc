#include "worker/layers/pass.h"

#include <algorithm>

#include "kernels/rowwise/row_op.h"

namespace yoke {

void Pass::Remember(const History& history) const {
  if (!batch.marks.empty()) {
    rowwise::RememberMarks op = {history, static_cast<int>(batch.marks.size())};
    std::ranges::copy(batch.marks, op.marks);
    backend.Apply({.rows = 1, .places = batch.places}, op);
  }
  backend.Apply(batch, rowwise::Remember{history});
}

}  // namespace yoke
