// How ranks exchange activations.
#pragma once

#include <cstdint>
#include <span>

#include "common/architectures/window.h"
#include "common/status.h"
#include "kernels/backend.h"

namespace yoke {

// Every rank makes the same calls in the same order, from the thread that calls its back end.
// Exchanges work in place on the back end's memory, join its queue, and may be part of a Replay.
// After a failure they leave their data unspecified, and status() tells why.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // Gives every rank the sum of all ranks' `data`, equal to the bit.
  virtual void Sum(float* data, int64_t count) = 0;

  // Copies columns[r] of rank r's `matrix` into rank 0's, for every r.
  virtual void GatherColumns(int rows, Rows matrix, std::span<const Interval> columns) = 0;

  // Copies rank 0's `data` to the others.
  virtual void Broadcast(void* data, int64_t bytes) = 0;

  // The first failure. Any thread may call it.
  virtual absl::Status status() = 0;

  // Makes exchanges that wait, and all later ones, fail. Any thread may call it; it does not block.
  virtual void Abort() = 0;
};

// Runs each kind of exchange and checks its values, since a broken link can give wrong numbers and
// no error. Every rank calls it.
absl::Status CheckCollectives(Collectives& collectives, Backend& backend, int rank, int ranks);

}  // namespace yoke
