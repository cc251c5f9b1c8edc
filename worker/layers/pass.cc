#include "worker/layers/pass.h"

#include <algorithm>

#include "kernels/rowwise/row_op.h"

namespace yoke {

void Pass::Remember(const History& history) const {
  const int marks =
      batch.window_marks != nullptr ? batch.rows : static_cast<int>(batch.marks.size());
  if (marks > 0) {
    rowwise::RememberMarks op = {
        .history = history, .count = marks, .window_marks = batch.window_marks};
    std::ranges::copy(batch.marks, op.marks);
    backend.Apply({.rows = 1, .places = batch.places}, op);
  }
  backend.Apply(batch, rowwise::Remember{history});
}

}  // namespace yoke
