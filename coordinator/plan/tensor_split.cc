#include "coordinator/plan/tensor_split.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "common/architectures/shares.h"
#include "common/arithmetic.h"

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
int HeadUnit(const ModelSpec& model, const LayerCuts& cuts, int ranks) {
  const int groups = std::lcm(cuts.heads, model.heads / model.kv_heads);
  return model.heads / groups >= ranks ? groups : cuts.heads;
}

}  // namespace

void SplitTensors(const ModelSpec& model, const std::vector<double>& weights, v1::Plan& plan) {
  const int ranks = plan.ranks_size();
  plan.set_split("tensor");
  const std::vector<v1::Range> vocabulary = Dealer(weights).Deal(model.vocabulary, kVocabularyUnit);
  for (int rank = 0; rank < ranks; ++rank) {
    *plan.mutable_ranks(rank)->mutable_vocabulary() = vocabulary[rank];
    plan.mutable_ranks(rank)->clear_layers();
  }

  Dealer head_dealer(weights);
  Dealer column_dealer(weights);
  Dealer expert_dealer(weights);
  const std::vector<v1::Range> all_experts(ranks, MakeRange(0, model.experts));
  const std::vector<v1::Range> all_columns(ranks, MakeRange(0, model.expert_width));
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const LayerCuts cuts = LegalCuts(model, layer);
    const auto heads = head_dealer.Deal(model.heads, HeadUnit(model, cuts, ranks));
    const auto dense = column_dealer.Deal(model.dense_width, cuts.dense_columns);
    const bool by_columns = column_dealer.DividesEvenly(model.expert_width / cuts.expert_columns);
    const auto experts = by_columns ? all_experts : expert_dealer.Deal(model.experts, 1);
    const auto columns =
        by_columns ? column_dealer.Deal(model.expert_width, cuts.expert_columns) : all_columns;
    for (int rank = 0; rank < ranks; ++rank) {
      v1::LayerShare& share = *plan.mutable_ranks(rank)->add_layers();
      *share.mutable_heads() = heads[rank];
      *share.mutable_dense_columns() = dense[rank];
      *share.mutable_experts() = experts[rank];
      *share.mutable_expert_columns() = columns[rank];
    }
  }
}

}  // namespace yoke
