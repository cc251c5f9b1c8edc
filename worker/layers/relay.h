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

// Every rank goes through all of the flow's blocks. A rank that holds a share of the current one
// finds the whole residual, and puts its share's output into Term(). Each then calls EndBlock().
class Relay {
 public:
  Relay(const RankContext& context, const Flow& flow, int rows, Rows residual)
      : context_(context), blocks_(flow.blocks), rows_(rows), residual_(residual) {}

  bool has_ended() const { return blocks_.empty(); }
  bool holds() const { return std::ranges::count(block().holders, context_.rank) != 0; }

  // Only one holder keeps the residual in its term, so the sum is also the residual addition.
  Sum Term(float scale) const {
    return {residual_, block().holders.front() == context_.rank, scale};
  }

  // Gives every holder the first one's `input` of the block, unless they have the same bits anyway.
  // Every rank calls it, before EndBlock.
  void AgreeOn(Rows input) const {
    if (block().holders.size() == 1 || !context_.collectives->joins_unlike_devices()) return;
    context_.collectives->Run({Exchange::Kind::kBroadcast, block().holders.front()}, input.data,
                              BytesOf(input));
  }

  void EndBlock() {
    HandOn(residual_);
    blocks_ = blocks_.subspan(1);
  }

  // For a block whose `output` is narrower than the residual, into which write(keep) puts it as a
  // term. If all who need the residual have the old one, only the output is exchanged.
  template <typename Write>
  void EndBlock(Rows output, const Write& write) {
    const bool is_narrow = block().holders_go_on;
    if (is_narrow) HandOn(output);
    if (holds()) write(is_narrow || Term(1).keep);
    if (!is_narrow) HandOn(residual_);
    blocks_ = blocks_.subspan(1);
  }

 private:
  const Block& block() const { return blocks_.front(); }

  int64_t BytesOf(Rows rows) const { return int64_t{rows_} * rows.width * int64_t{sizeof(float)}; }

  void HandOn(Rows term) const {
    const Exchange& exchange = block().after;
    const int64_t bytes = BytesOf(term);
    if (exchange.sums() && !holds()) context_.backend.Clear(term.data, bytes);
    if (exchange.involves(context_.rank)) context_.collectives->Run(exchange, term.data, bytes);
  }

  RankContext context_;
  std::span<const Block> blocks_;  // The current one, and those after it.
  int rows_;
  Rows residual_;
};

}  // namespace yoke
