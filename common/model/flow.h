// How activations travel among ranks. That follows from who holds what, so the workers have no code
// for any particular split.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "common/model/sharding.h"

namespace yoke {

// A part of the model that writes the residual.
struct Block {
  std::vector<int> owners;    // The ranks with a shard of it, in order.
  Exchange after;             // Completes the residual on the next block's owners.
  bool owners_go_on = false;  // Whether all of those are among this block's.

  bool IsOwnedBy(int rank) const { return std::ranges::count(owners, rank) != 0; }

  // Confines an exchange among the owners to their host, where `after` is.
  Exchange AmongOwners(Exchange exchange) const {
    if (exchange.kind != Exchange::Kind::kNone) exchange.sources = exchange.targets = after.sources;
    return exchange;
  }
};

struct Flow {
  // The embedding, and then each layer's mixer and feed-forward block.
  std::vector<Block> blocks;
  // The ranks with a shard of the output head. The first gathers the logits, samples and reports.
  std::vector<int> head_owners;
  // Takes sampled tokens to the embedding's owners.
  Exchange tokens;
  // How many steps can run at once, each on another rank or host.
  int stages = 1;
  // Whether every block ends in an all-reduce, and no expert is offloaded.
  bool can_overlap = false;

  // Whether a batch runs as two halves, each computed during the other's exchanges. Each half reads
  // all weights, which small halves cannot afford, and nor can experts that cross the same link.
  bool OverlapsExchanges(int rows) const { return can_overlap && rows >= 1024; }

  int sampler() const { return head_owners.front(); }
};

// What brings the sum of the terms that `writers` have to `readers`.
Exchange Between(const std::vector<int>& writers, const std::vector<int>& readers);

// `plan` must give every weight an owner.
Flow FlowOf(const v1::Plan& plan);

// The sampler, and those with expert tiers.
std::vector<int> ReportingRanks(const v1::Plan& plan);

// The flow of a step on the shared prompt path, if the plan allows that.
std::optional<Flow> SharedFlowOf(const v1::Plan& plan);

}  // namespace yoke
