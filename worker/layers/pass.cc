#include "worker/layers/pass.h"

#include "kernels/rowwise/row_op.h"

namespace yoke {

void Pass::Remember(const History& history) const {
  for (const Mark& mark : batch.marks) {
    backend.Apply({.rows = 1, .places = batch.places}, rowwise::RememberMark{history, mark});
  }
  backend.Apply(batch, rowwise::Remember{history});
}

}  // namespace yoke
