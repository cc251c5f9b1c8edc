// The collectives by which ranks exchange activations: all-reduce, reduce, broadcast, send, gather.
#pragma once

#include <cstdint>
#include <span>

#include "common/base/status.h"
#include "common/program/exchange.h"
#include "common/program/tensor_view.h"
#include "kernels/backend.h"

namespace yoke {

// The size by which an exchange's latency is measured: a typical row of activations.
inline constexpr int64_t kRowBytes = 8192;

// The ranks that exchanges involve call them in one order, from the thread that calls their back
// end. Exchanges work in place on the back end's memory, run in its stream, and may be captured in
// a CUDA graph. After a failure they leave their data unspecified, and status() tells why.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // `exchange` must involve this rank. An all-reduce or a reduce sums floats, and gives the same
  // bits to all that get the result.
  virtual void Run(const Exchange& exchange, void* data, int64_t bytes) = 0;

  // An all-reduce of a block's output, whose sum is added to `residual`, or if that is null
  // replaces `terms`. Returns false, and does nothing, unless it has a faster way than Run and an
  // addition. Where PacksTerms says so, it may round each term to 16 bits.
  virtual bool FusedAllReduce(const Exchange& /*exchange*/, float* /*terms*/, float* /*residual*/,
                              int /*count*/) {
    return false;
  }

  // Copies columns[r] of rank r's `matrix` into rank `to`'s, for every r. Involves all ranks.
  virtual void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) = 0;

  // Whether the ranks' GEMMs may round differently, as those of unlike generations of cards do. All
  // ranks give the same answer.
  virtual bool joins_unlike_devices() const { return false; }

  // The first failure. Any thread may call it.
  virtual absl::Status status() = 0;

  // Makes exchanges that wait, and all later ones, fail. Any thread may call it; it does not block.
  virtual void Abort() = 0;
};

// Runs each kind of exchange and checks its values, since a broken link can give wrong numbers and
// no error. Every rank calls it.
absl::Status CheckCollectives(Collectives& collectives, Backend& backend, int rank, int ranks);

// Likewise for a link without sends, among at most four ranks.
absl::Status CheckDirectLink(Collectives& link, Backend& backend, int rank, int ranks);

}  // namespace yoke
