#include "common/model/flow.h"

#include <algorithm>
#include <functional>

#include "common/model/host_ranks.h"

namespace yoke {
namespace {

using Kind = Exchange::Kind;

bool Has(const v1::Range& range) { return range.begin() < range.end(); }

std::vector<int> Owners(const v1::Plan& plan,
                        const std::function<bool(const v1::RankPlan&)>& holds) {
  std::vector<int> ranks;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    if (holds(plan.ranks(rank))) ranks.push_back(rank);
  }
  YOKE_CHECK(!ranks.empty());
  return ranks;
}

// Like Between, but leaves out the hosts that have neither the writers nor the readers.
Exchange BetweenHosts(const v1::Plan& plan, const std::vector<int>& writers,
                      const std::vector<int>& readers) {
  Exchange exchange = Between(writers, readers);
  if (CountHosts(plan) == 1 || !(exchange.sums() || exchange.spreads())) return exchange;
  const Interval sources = RanksOfHost(plan, plan.ranks(writers.front()).host());
  const Interval targets = RanksOfHost(plan, plan.ranks(readers.front()).host());
  if (writers.back() < sources.end && readers.back() < targets.end) {
    exchange.sources = sources;
    exchange.targets = targets;
  }
  return exchange;
}

// An exchange among all ranks keeps them in the same step, and so does a send back.
int CountStages(const std::vector<Block>& blocks) {
  int stages = 1;
  for (const Block& block : blocks) {
    const Exchange& after = block.after;
    if (after.kind == Kind::kNone || (after.has_groups() && after.sources == after.targets))
      continue;
    const bool goes_forward = after.kind == Kind::kSend ? after.from < after.to
                                                        : after.sources.begin < after.targets.begin;
    if (!goes_forward) return 1;
    ++stages;
  }
  return stages;
}

Flow FlowOn(const v1::Plan& plan, bool is_shared_path) {
  Flow flow;
  const auto add_block = [&](const auto& holds) { flow.blocks.push_back({Owners(plan, holds)}); };
  add_block([](const v1::RankPlan& rank) { return Has(EmbeddingRows(rank)); });
  for (int layer = 0; layer < plan.ranks(0).layers_size(); ++layer) {
    add_block([=](const v1::RankPlan& rank) { return Has(rank.layers(layer).heads()); });
    add_block([=](const v1::RankPlan& rank) {
      const v1::LayerShare& share = rank.layers(layer);
      return Has(share.dense_columns()) ||
             (is_shared_path ? Has(share.shared_experts()) : HasExperts(share));
    });
  }
  flow.head_owners = Owners(plan, [](const v1::RankPlan& rank) { return Has(rank.vocabulary()); });

  for (size_t i = 0; i < flow.blocks.size(); ++i) {
    const bool is_last = i + 1 == flow.blocks.size();
    Block& block = flow.blocks[i];
    const std::vector<int>& readers = is_last ? flow.head_owners : flow.blocks[i + 1].owners;
    block.after = BetweenHosts(plan, block.owners, readers);
    block.owners_go_on = std::ranges::includes(block.owners, readers);
  }
  flow.tokens = BetweenHosts(plan, {flow.sampler()}, flow.blocks.front().owners);
  flow.stages = CountStages(flow.blocks);
  const auto all_reduces = [](const Block& block) { return block.after.kind == Kind::kAllReduce; };
  flow.can_overlap = flow.stages == 1 && std::ranges::any_of(flow.blocks, all_reduces) &&
                     std::ranges::none_of(plan.ranks(), &v1::RankPlan::has_tiers);
  return flow;
}

}  // namespace

Exchange Between(const std::vector<int>& writers, const std::vector<int>& readers) {
  const int from = writers.front();
  const int to = readers.front();
  if (writers.size() > 1) {
    return readers.size() > 1 ? Exchange{Kind::kAllReduce}
                              : Exchange{.kind = Kind::kReduce, .to = to};
  }
  if (readers.size() > 1) return {.kind = Kind::kBroadcast, .from = from};
  return from == to ? Exchange() : Exchange{Kind::kSend, from, to};
}

Flow FlowOf(const v1::Plan& plan) { return FlowOn(plan, false); }

std::vector<int> ReportingRanks(const v1::Plan& plan) {
  const v1::RankPlan* sampler = &plan.ranks(FlowOf(plan).sampler());
  return Owners(plan,
                [=](const v1::RankPlan& rank) { return &rank == sampler || rank.has_tiers(); });
}

std::optional<Flow> SharedFlowOf(const v1::Plan& plan) {
  return HasSharedPath(plan) ? std::optional(FlowOn(plan, true)) : std::nullopt;
}

}  // namespace yoke
