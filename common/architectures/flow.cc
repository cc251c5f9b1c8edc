#include "common/architectures/flow.h"

#include <algorithm>
#include <functional>

#include "common/architectures/shares.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

using Kind = Exchange::Kind;

bool Has(const v1::Range& range) { return range.begin() < range.end(); }

std::vector<int> Holders(const v1::Plan& plan,
                         const std::function<bool(const v1::RankPlan&)>& holds) {
  std::vector<int> ranks;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (holds(plan.ranks(rank))) ranks.push_back(rank);
  }
  YOKE_CHECK(!ranks.empty());
  return ranks;
}

Exchange Between(const std::vector<int>& writers, const std::vector<int>& readers) {
  const int from = writers.front();
  const int to = readers.front();
  if (writers.size() > 1) {
    return readers.size() > 1 ? Exchange{Kind::kSum} : Exchange{.kind = Kind::kSumInto, .to = to};
  }
  if (readers.size() > 1) return {.kind = Kind::kBroadcast, .from = from};
  return from == to ? Exchange() : Exchange{Kind::kSend, from, to};
}

// An exchange among all ranks keeps them in the same step, and so does a send back.
int CountStages(const std::vector<Block>& blocks) {
  int stages = 1;
  for (const Block& block : blocks) {
    if (block.after.kind == Kind::kNone) continue;
    if (block.after.kind != Kind::kSend || block.after.to < block.after.from) return 1;
    ++stages;
  }
  return stages;
}

bool HasSharedExperts(const v1::LayerShare& share) { return Has(share.shared_experts()); }

Flow FlowWhere(const v1::Plan& plan, bool (*has_feed_forward)(const v1::LayerShare&)) {
  Flow flow;
  const auto add_block = [&](const auto& holds) { flow.blocks.push_back({Holders(plan, holds)}); };
  add_block([](const v1::RankPlan& rank) { return Has(EmbeddingRows(rank)); });
  for (int layer = 0; layer < plan.ranks(0).layers_size(); ++layer) {
    add_block([=](const v1::RankPlan& rank) { return Has(rank.layers(layer).heads()); });
    add_block([=](const v1::RankPlan& rank) { return has_feed_forward(rank.layers(layer)); });
  }
  flow.head_holders =
      Holders(plan, [](const v1::RankPlan& rank) { return Has(rank.vocabulary()); });

  for (size_t i = 0; i < flow.blocks.size(); ++i) {
    const bool is_last = i + 1 == flow.blocks.size();
    Block& block = flow.blocks[i];
    const std::vector<int>& readers = is_last ? flow.head_holders : flow.blocks[i + 1].holders;
    block.after = Between(block.holders, readers);
    block.holders_go_on = std::ranges::includes(block.holders, readers);
  }
  flow.tokens = Between({flow.sampler()}, flow.blocks.front().holders);
  flow.stages = CountStages(flow.blocks);
  return flow;
}

}  // namespace

Flow FlowOf(const v1::Plan& plan) { return FlowWhere(plan, HasFeedForward); }

std::vector<int> ReportingRanks(const v1::Plan& plan) {
  const v1::RankPlan* sampler = &plan.ranks(FlowOf(plan).sampler());
  return Holders(plan,
                 [=](const v1::RankPlan& rank) { return &rank == sampler || rank.has_tiers(); });
}

std::optional<Flow> SharedFlowOf(const v1::Plan& plan) {
  const bool shares = std::ranges::any_of(
      plan.ranks(), [](const v1::RankPlan& rank) { return HasSharedExperts(rank.layers(0)); });
  return shares ? std::optional(FlowWhere(plan, HasSharedExperts)) : std::nullopt;
}

}  // namespace yoke
