// Collectives through Mailboxes, as kernels that take part in programmatic dependent launch. All
// ranks make the same calls. Each kernel moves up to kMailboxWords elements from each rank.
#pragma once

#include <span>

#include "common/program/tensor_view.h"
#include "kernels/cuda/exchange/mailboxes.h"
#include "kernels/cuda/launcher.h"

namespace yoke::cuda {

struct AllReduceProblem {
  const float* terms = nullptr;
  int count = 0;
  float* out = nullptr;  // May be `terms`, or null on a rank that does not want the sum.
  bool keep = false;     // Adds the sum to `out`.
};

// That of Collectives::FusedAllReduce.
inline AllReduceProblem FusedProblem(float* terms, float* residual, int count) {
  return {terms, count, residual != nullptr ? residual : terms, residual != nullptr};
}

void DirectAllReduce(Launcher& launcher, const Mailboxes& boxes, const AllReduceProblem& sum);

// Offers parts[rank] of `data` to the others, and takes theirs if `receives`. An element is a
// uint16_t of any bits, or a uint32_t with those of a float.
template <typename Element>
void DirectAllGather(Launcher& launcher, const Mailboxes& boxes, Element* data,
                     std::span<const Interval> parts, bool receives);

}  // namespace yoke::cuda
