#include "common/model/sharding.h"

#include <algorithm>

#include "common/files/errors.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

// Fails unless the ranks' parts, less the empty ones, lie end to end from 0 to `whole`.
absl::Status CheckTiling(const v1::Plan& plan,
                         absl::FunctionRef<v1::Range(const v1::RankPlan&)> part_of, int whole,
                         const std::string& what) {
  std::vector<Interval> parts;
  for (const v1::RankPlan& rank : plan.ranks()) parts.push_back(ToInterval(part_of(rank)));
  std::erase_if(parts, [](Interval part) { return part.begin >= part.end; });
  std::ranges::sort(parts, {}, &Interval::begin);
  parts.push_back({whole, whole});
  int covered = 0;
  for (const Interval part : parts) {
    if (part.begin != covered) {
      return Invalid("the plan gives %d to %d of the %d %s %s", std::min(covered, part.begin),
                     std::max(covered, part.begin), whole, what,
                     part.begin > covered ? "to no rank" : "to a rank too many");
    }
    covered = part.end;
  }
  return absl::OkStatus();
}

// One way in which ranks divide a layer.
struct Dimension {
  const char* name;
  const v1::Range& (v1::LayerShare::*range)() const;
  int whole;
  int cut;
  bool is_tiled;  // Whether the ranks' ranges must cover it exactly once.
};

// Experts and their columns are covered only together.
std::array<Dimension, 5> DimensionsOf(const Layer& layer, bool has_shared_path) {
  using Share = v1::LayerShare;
  const LayerCuts cuts = LegalCuts(layer);
  const FeedForward& ffn = layer.ffn;
  return {
      {{"heads", &Share::heads, layer.mixer.heads, layer.mixer.cut, true},
       {"dense columns", &Share::dense_columns, ffn.dense_width(), cuts.dense_columns, true},
       {"experts", &Share::experts, ffn.expert_count(), 1, false},
       {"shared experts", &Share::shared_experts, ffn.expert_count(), 1, has_shared_path},
       {"expert columns", &Share::expert_columns, ffn.expert_width(), cuts.expert_columns, false}}};
}

absl::Status CheckLayerCoverage(const Layer& layer, const v1::Plan& plan, int index) {
  for (const auto& [name, range, whole, cut, is_tiled] : DimensionsOf(layer, HasSharedPath(plan))) {
    if (!is_tiled) continue;
    const auto part = [&](const v1::RankPlan& rank) { return (rank.layers(index).*range)(); };
    RETURN_IF_ERROR(CheckTiling(plan, part, whole, absl::StrFormat("%s of layer %d", name, index)));
  }
  for (int expert = 0; expert < layer.ffn.expert_count(); ++expert) {
    const auto part = [&](const v1::RankPlan& rank) {
      const v1::LayerShare& share = rank.layers(index);
      const bool holds = expert >= share.experts().begin() && expert < share.experts().end();
      return holds ? share.expert_columns() : v1::Range();
    };
    RETURN_IF_ERROR(
        CheckTiling(plan, part, layer.ffn.expert_width(),
                    absl::StrFormat("columns of expert %d of layer %d", expert, index)));
  }
  return absl::OkStatus();
}

absl::Status CheckRange(const v1::Range& range, int whole, int cut, const char* what) {
  if (range.begin() < 0 || range.begin() > range.end() || range.end() > whole) {
    return Invalid("%s %d to %d do not lie within 0 to %d", what, range.begin(), range.end(),
                   whole);
  }
  if (range.begin() % cut == 0 && range.end() % cut == 0) return absl::OkStatus();
  return Invalid("%s %d to %d are not cut at multiples of %d", what, range.begin(), range.end(),
                 cut);
}

absl::Status CheckLayerCount(const ModelSpec& model, const v1::RankPlan& rank) {
  if (rank.layers_size() == std::ssize(model.layers)) return absl::OkStatus();
  return Invalid("the plan has %d layers, but the model has %d", rank.layers_size(),
                 model.layers.size());
}

}  // namespace

Interval ToInterval(const v1::Range& range) { return {range.begin(), range.end()}; }

const v1::Range& EmbeddingRows(const v1::RankPlan& rank) {
  return rank.has_embedding() ? rank.embedding() : rank.vocabulary();
}

bool HasExperts(const v1::LayerShare& share) {
  return ToInterval(share.experts()).size() > 0 && ToInterval(share.expert_columns()).size() > 0;
}

bool HasSharedPath(const v1::Plan& plan) {
  return std::ranges::any_of(plan.ranks(0).layers(), &v1::LayerShare::has_shared_experts);
}

LayerCuts LegalCuts(const Layer& layer) {
  const FeedForward& ffn = layer.ffn;
  LayerCuts cuts{.heads = layer.mixer.cut};
  if (ffn.dense_width() > 0) cuts.dense_columns = CutWeights(ffn.dense.down.type);
  if (!ffn.experts.empty()) cuts.expert_columns = CutWeights(ffn.experts.front().down.type);
  return cuts;
}

absl::Status CheckRanges(const ModelSpec& model, const v1::RankPlan& rank) {
  RETURN_IF_ERROR(CheckLayerCount(model, rank));
  for (int layer = 0; layer < rank.layers_size(); ++layer) {
    for (const auto& [name, range, whole, cut, is_tiled] :
         DimensionsOf(model.layers[layer], true)) {
      const absl::Status status = CheckRange((rank.layers(layer).*range)(), whole, cut, name);
      if (!status.ok()) return Invalid("in layer %d of the plan, %s", layer, status.message());
    }
  }
  RETURN_IF_ERROR(CheckRange(rank.vocabulary(), model.vocabulary, 1, "vocabulary rows"));
  return CheckRange(EmbeddingRows(rank), model.vocabulary, 1, "embedding rows");
}

absl::Status CheckCoverage(const ModelSpec& model, const v1::Plan& plan) {
  for (const v1::RankPlan& rank : plan.ranks()) RETURN_IF_ERROR(CheckLayerCount(model, rank));
  const int rows = model.vocabulary;
  RETURN_IF_ERROR(
      CheckTiling(plan, std::mem_fn(&v1::RankPlan::vocabulary), rows, "rows of the vocabulary"));
  RETURN_IF_ERROR(CheckTiling(plan, EmbeddingRows, rows, "rows of the embedding"));
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    RETURN_IF_ERROR(CheckLayerCoverage(model.layers[layer], plan, layer));
  }
  return absl::OkStatus();
}

}  // namespace yoke
