#include "coordinator/plan/splits.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "common/model/decoder.h"
#include "common/model/host_ranks.h"
#include "common/model/sharding.h"

namespace yoke {
namespace {

// Keeps each rank's logits aligned for wide stores.
constexpr int kVocabularyUnit = 64;

// With whole experts, routing leaves the busier of two ranks about 1.24 times its share. Columns
// are the better cut while they are more even than that by a margin.
constexpr double kMostColumnImbalance = 1.2;

constexpr double kRoundingSlack = 1e-9;

v1::Range MakeRange(int begin, int end) {
  v1::Range range;
  range.set_begin(begin);
  range.set_end(end);
  return range;
}

// Divides one dimension, layer after layer. A rank that rounding left short in one layer is first
// in line in the next, so the totals stay in proportion even if no single layer can.
class Dealer {
 public:
  explicit Dealer(std::vector<double> weights)
      : fractions_(std::move(weights)), owed_(fractions_.size()) {
    const double sum = std::reduce(fractions_.begin(), fractions_.end());
    for (double& fraction : fractions_) fraction /= sum;
  }

  // Consecutive ranges that cover `size`, and begin at multiples of `unit`.
  std::vector<v1::Range> Deal(int size, int unit) {
    const int units = DivideUp(size, unit);
    std::vector<int> counts;
    for (size_t rank = 0; rank < fractions_.size(); ++rank) {
      const double fair = units * fractions_[rank];
      counts.push_back(static_cast<int>(fair + kRoundingSlack));
      owed_[rank] += (fair - counts[rank]) * unit;
    }
    for (int left = units - std::reduce(counts.begin(), counts.end()); left > 0; --left) {
      const auto neediest = std::ranges::max_element(owed_);
      ++counts[neediest - owed_.begin()];
      *neediest -= unit;
    }
    std::vector<v1::Range> ranges;
    for (int begin = 0; const int count : counts) {
      ranges.push_back(MakeRange(begin, std::min(begin + count * unit, size)));
      begin = ranges.back().end();
    }
    return ranges;
  }

  bool DividesEvenly(int units) const {
    return std::ranges::all_of(fractions_, [&](double fraction) {
      return std::ceil(units * fraction - kRoundingSlack) <=
             kMostColumnImbalance * units * fraction;
    });
  }

 private:
  std::vector<double> fractions_;
  std::vector<double> owed_;
};

// Whole groups while every rank can have one, so that no KV head is held twice.
int HeadUnit(const Mixer& mixer, int ranks) {
  const int groups = std::lcm(mixer.cut, mixer.group);
  return mixer.heads / groups >= ranks ? groups : mixer.cut;
}

// Among the ranks from `first_rank` on, which have `weights`.
void ShardLayers(const ModelSpec& model, Interval layers, int first_rank,
                 const std::vector<double>& weights, v1::Plan& plan) {
  const auto ranks = static_cast<int>(weights.size());
  std::map<std::string_view, Dealer> head_dealers;  // For each kind of mixer.
  Dealer column_dealer(weights);
  Dealer expert_dealer(weights);
  for (int layer = layers.begin; layer < layers.end; ++layer) {
    const LayerCuts cuts = LegalCuts(model.layers[layer]);
    const Mixer& mixer = model.layers[layer].mixer;
    const FeedForward& ffn = model.layers[layer].ffn;
    const std::vector all_experts(ranks, MakeRange(0, ffn.expert_count()));
    const std::vector all_columns(ranks, MakeRange(0, ffn.expert_width()));
    Dealer& head_dealer = head_dealers.try_emplace(mixer.kind, weights).first->second;
    const auto heads = head_dealer.Deal(mixer.heads, HeadUnit(mixer, ranks));
    const auto dense = column_dealer.Deal(ffn.dense_width(), cuts.dense_columns);
    const bool by_columns = column_dealer.DividesEvenly(ffn.expert_width() / cuts.expert_columns);
    const auto experts = by_columns ? all_experts : expert_dealer.Deal(ffn.expert_count(), 1);
    const auto columns =
        by_columns ? column_dealer.Deal(ffn.expert_width(), cuts.expert_columns) : all_columns;
    for (int rank = 0; rank < ranks; ++rank) {
      v1::LayerShare& share = *plan.mutable_ranks(first_rank + rank)->mutable_layers(layer);
      *share.mutable_heads() = heads[rank];
      *share.mutable_dense_columns() = dense[rank];
      *share.mutable_experts() = experts[rank];
      *share.mutable_expert_columns() = columns[rank];
    }
  }
}

// A layer goes to the stage whose part of all bytes holds the layer's middle, except where that
// would leave a stage with none.
std::vector<Interval> LayersOfStages(const ModelSpec& model, const std::vector<double>& weights) {
  const auto layers = static_cast<int>(model.layers.size());
  if (weights.size() == 1) return {{0, layers}};
  std::vector<double> layer_bytes;
  layer_bytes.reserve(layers);
  for (const Layer& layer : model.layers) {
    layer_bytes.push_back(static_cast<double>(MeasureLayer(model, layer).weight_bytes));
  }
  const double all_bytes = std::reduce(layer_bytes.begin(), layer_bytes.end());
  const double bytes_per_weight = all_bytes / std::reduce(weights.begin(), weights.end());

  std::vector<Interval> stages(1);
  double room_bytes = weights[0] * bytes_per_weight;
  for (int layer = 0; layer < layers; ++layer) {
    const double bytes = layer_bytes[layer];
    const auto later = std::ssize(weights) - std::ssize(stages);
    if (layer > 0 && later > 0 && (room_bytes < bytes / 2 || later == layers - layer)) {
      room_bytes += weights[stages.size()] * bytes_per_weight;
      stages.push_back({layer, layer});
    }
    room_bytes -= bytes;
    ++stages.back().end;
  }
  return stages;
}

// A pipeline of `stages`, each of which is a group of tensor-parallel ranks. The first has the
// embedding, and the last the head.
void SplitIntoStages(const ModelSpec& model, const std::vector<Interval>& stages,
                     const std::vector<double>& weights, v1::Plan& plan) {
  std::vector<double> stage_weights(stages.size());
  std::ranges::transform(stages, stage_weights.begin(), [&](Interval ranks) {
    return std::reduce(weights.begin() + ranks.begin, weights.begin() + ranks.end);
  });
  const std::vector<Interval> layers = LayersOfStages(model, stage_weights);
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const Interval ranks = stages[stage];
    const std::vector own(weights.begin() + ranks.begin, weights.begin() + ranks.end);
    ShardLayers(model, layers[stage], ranks.begin, own, plan);
    const bool has_embedding = stage == 0;
    const bool has_head = stage + 1 == stages.size();
    for (int index = ranks.begin;
         const v1::Range& rows : Dealer(own).Deal(model.vocabulary, kVocabularyUnit)) {
      v1::RankPlan& rank = *plan.mutable_ranks(index++);
      if (has_head) *rank.mutable_vocabulary() = rows;
      if (has_embedding != has_head) *rank.mutable_embedding() = has_head ? MakeRange(0, 0) : rows;
    }
  }
}

std::vector<Interval> StagesOf(std::string_view split, const v1::Plan& plan) {
  if (split == "tensor") return {{0, plan.ranks_size()}};
  if (split == "expert") return {{0, 1}};
  if (split == kHybridSplit) return RanksOfHosts(plan);
  std::vector<Interval> stages(plan.ranks_size());
  for (int rank = 0; rank < plan.ranks_size(); ++rank) stages[rank] = {rank, rank + 1};
  return stages;
}

void DealExperts(const ModelSpec& model, const std::vector<double>& weights, v1::Plan& plan) {
  Dealer dealer(weights);
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const FeedForward& ffn = model.layers[layer].ffn;
    const std::vector<v1::Range> experts = dealer.Deal(ffn.expert_count(), 1);
    for (int rank = 0; rank < plan.ranks_size(); ++rank) {
      v1::LayerShare& share = *plan.mutable_ranks(rank)->mutable_layers(layer);
      *share.mutable_experts() = experts[rank];
      *share.mutable_expert_columns() = MakeRange(0, ffn.expert_width());
    }
  }
}

void EmptyRanges(const ModelSpec& model, v1::RankPlan& rank) {
  v1::LayerShare none;
  *none.mutable_heads() = *none.mutable_dense_columns() = MakeRange(0, 0);
  *none.mutable_experts() = *none.mutable_expert_columns() = MakeRange(0, 0);
  *rank.mutable_vocabulary() = MakeRange(0, 0);
  rank.clear_embedding();
  rank.clear_layers();
  for (size_t layer = 0; layer < model.layers.size(); ++layer) *rank.add_layers() = none;
}

}  // namespace

absl::Status CheckSplit(const ModelSpec& model, std::string_view split, int ranks, int hosts) {
  if (split == kHybridSplit) {
    if (hosts == 1) return Invalid("--split hybrid needs several hosts (--hosts)");
    if (hosts <= std::ssize(model.layers)) return absl::OkStatus();
    return Invalid("--split hybrid needs a layer for each of the %d hosts, but the model has %d",
                   hosts, model.layers.size());
  }
  if (std::ranges::count(kSplits, split) == 0) {
    return Invalid("--split is \"%s\", but must be auto, tensor, layer or expert", split);
  }
  if (split == "layer" && ranks > std::ssize(model.layers)) {
    return Invalid(
        "--split layer needs a layer for each of the %d ranks, but the model has %d layers; "
        "--split tensor suits any number of ranks",
        ranks, model.layers.size());
  }
  if (split == "expert" && ranks > model.experts) {
    return Invalid(
        "--split expert needs an expert for each of the %d ranks, but the model has %d experts in "
        "a layer; --split tensor suits any model",
        ranks, model.experts);
  }
  return absl::OkStatus();
}

absl::Status SplitModel(const ModelSpec& model, std::string_view split,
                        const std::vector<double>& weights, v1::Plan& plan) {
  YOKE_CHECK(!weights.empty() && std::ssize(weights) == plan.ranks_size());
  RETURN_IF_ERROR(CheckSplit(model, split, plan.ranks_size(), CountHosts(plan)));
  plan.set_split(std::string(split));
  for (v1::RankPlan& rank : *plan.mutable_ranks()) EmptyRanges(model, rank);
  SplitIntoStages(model, StagesOf(split, plan), weights, plan);
  if (split == "expert") DealExperts(model, weights, plan);
  return absl::OkStatus();
}

void ShareLayers(const ModelSpec& model, const std::vector<double>& owner_weights, v1::Plan& plan) {
  const int ranks = plan.ranks_size();
  if (plan.split() != "layer" || ranks == 1 || ranks > model.experts || CountHosts(plan) > 1)
    return;
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (model.layers[layer].ffn.experts.empty()) continue;
    std::vector<double> weights(ranks, 1);
    for (int rank = 0; rank < ranks; ++rank) {
      if (plan.ranks(rank).layers(layer).experts().end() > 0) weights[rank] = owner_weights[rank];
    }
    // One expert each is set aside, so that no shard is empty.
    const std::vector<v1::Range> rest = Dealer(weights).Deal(model.experts - ranks, 1);
    for (int rank = 0; rank < ranks; ++rank) {
      *plan.mutable_ranks(rank)->mutable_layers(layer)->mutable_shared_experts() =
          MakeRange(rest[rank].begin() + rank, rest[rank].end() + rank + 1);
    }
  }
}

}  // namespace yoke
