// How activations travel among ranks. That follows from who holds what, so the workers have no code
// for any particular split.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace yoke {

namespace v1 {
class Plan;
}

struct Exchange {
  enum class Kind : uint8_t {
    kNone,
    kSend,       // From `from` to `to`. The other ranks take no part, and may run ahead.
    kBroadcast,  // From `from` to all.
    kSumInto,    // Of all ranks' terms, for `to`.
    kSum,        // Of all ranks' terms, for all.
  };

  Kind kind = Kind::kNone;
  int from = 0;
  int to = 0;

  bool sums() const { return kind == Kind::kSumInto || kind == Kind::kSum; }
  bool involves(int rank) const {
    return kind == Kind::kSend ? rank == from || rank == to : kind != Kind::kNone;
  }
  bool operator==(const Exchange&) const = default;
};

// A part of the model that writes the residual.
struct Block {
  std::vector<int> holders;    // The ranks with a share of it, in order.
  Exchange after;              // Completes the residual on the next block's holders.
  bool holders_go_on = false;  // Whether all of those are among this block's.
};

struct Flow {
  // The embedding, and then each layer's mixer and feed-forward block.
  std::vector<Block> blocks;
  // The ranks with a share of the output head. The first gathers the logits, samples and reports.
  std::vector<int> head_holders;
  // Takes sampled tokens to the embedding's holders.
  Exchange tokens;
  // How many steps can run at once, each on another rank.
  int stages = 1;

  int sampler() const { return head_holders.front(); }
};

// `plan` must give every weight an owner.
Flow FlowOf(const v1::Plan& plan);

// The sampler, and those with expert tiers.
std::vector<int> ReportingRanks(const v1::Plan& plan);

// The flow of a step on the shared prompt path, if the plan allows that.
std::optional<Flow> SharedFlowOf(const v1::Plan& plan);

}  // namespace yoke
