// Carries the residual from block to block, and from rank to rank, during one pass.
#pragma once

#include <algorithm>
#include <span>

#include "common/architectures/flow.h"
#include "kernels/backend.h"
#include "worker/collectives/collectives.h"

namespace yoke {

// A rank's device and its place among the others.
struct RankContext {
  Backend& backend;
  Collectives* collectives = nullptr;  // Null if this is the only rank.
  int rank = 0;
};

// Every rank goes through all of the flow's blocks. A rank with a share of the current one finds
// the whole residual, and puts its share's output into Term(). Each then calls EndBlock().
class Relay {
 public:
  Relay(const RankContext& context, const Flow& flow, int rows, Rows residual)
      : context_(context),
        blocks_(flow.blocks),
        residual_(residual),
        bytes_(int64_t{rows} * residual.width * int64_t{sizeof(float)}) {}

  // Only one holder keeps the residual in its term, so the sum is also the residual addition.
  Sum Term(float scale) const {
    return {residual_, blocks_.front().holders.front() == context_.rank, scale};
  }

  void EndBlock() {
    const auto& [holders, exchange] = blocks_.front();
    blocks_ = blocks_.subspan(1);
    if (exchange.sums() && std::ranges::count(holders, context_.rank) == 0) {
      context_.backend.Clear(residual_.data, bytes_);
    }
    if (exchange.involves(context_.rank))
      context_.collectives->Run(exchange, residual_.data, bytes_);
  }

 private:
  RankContext context_;
  std::span<const Block> blocks_;  // The current one, and those after it.
  Rows residual_;
  int64_t bytes_;
};

}  // namespace yoke
