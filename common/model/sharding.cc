#include "common/model/sharding.h"

#include <algorithm>

#include "common/files/errors.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

// Fails unless `parts`, less the empty ones, lie end to end from 0 to `whole`.
absl::Status CheckTiling(std::vector<Interval> parts, int whole, const std::string& what) {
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

absl::Status CheckLayerCoverage(const ModelSpec& model, const v1::Plan& plan, int layer) {
  const FeedForward& ffn = model.layers[layer].ffn;
  const int all_heads = model.layers[layer].mixer->sharding().heads;
  std::vector<Interval> heads;
  std::vector<Interval> dense;
  std::vector<Interval> shared;
  std::vector<std::vector<Interval>> columns(ffn.expert_count());
  for (const v1::RankPlan& rank : plan.ranks()) {
    const v1::LayerShare& share = rank.layers(layer);
    heads.push_back(ToInterval(share.heads()));
    dense.push_back(ToInterval(share.dense_columns()));
    shared.push_back(ToInterval(share.shared_experts()));
    const Interval experts = ToInterval(share.experts());
    for (int i = std::max(experts.begin, 0); i < std::min(experts.end, ffn.expert_count()); ++i) {
      columns[i].push_back(ToInterval(share.expert_columns()));
    }
  }
  const std::string where = " of layer " + std::to_string(layer);
  RETURN_IF_ERROR(CheckTiling(heads, all_heads, "heads" + where));
  RETURN_IF_ERROR(CheckTiling(dense, ffn.dense_width(), "dense columns" + where));
  if (HasSharedPath(plan)) {
    RETURN_IF_ERROR(CheckTiling(shared, ffn.expert_count(), "shared experts" + where));
  }
  for (int i = 0; i < ffn.expert_count(); ++i) {
    RETURN_IF_ERROR(CheckTiling(columns[i], ffn.expert_width(),
                                "columns of expert " + std::to_string(i) + where));
  }
  return absl::OkStatus();
}

absl::Status CheckRange(const v1::Range& range, int whole, int cut, const char* what) {
  if (range.begin() < 0 || range.begin() > range.end() || range.end() > whole) {
    return Invalid("%s %d to %d do not lie within 0 to %d", what, range.begin(), range.end(),
                   whole);
  }
  if (range.begin() % cut != 0 || range.end() % cut != 0) {
    return Invalid("%s %d to %d are not cut at multiples of %d", what, range.begin(), range.end(),
                   cut);
  }
  return absl::OkStatus();
}

absl::Status CheckShare(const Layer& layer, const v1::LayerShare& share) {
  const LayerCuts cuts = LegalCuts(layer);
  const FeedForward& ffn = layer.ffn;
  RETURN_IF_ERROR(CheckRange(share.heads(), layer.mixer->sharding().heads, cuts.heads, "heads"));
  RETURN_IF_ERROR(
      CheckRange(share.dense_columns(), ffn.dense_width(), cuts.dense_columns, "dense columns"));
  RETURN_IF_ERROR(CheckRange(share.experts(), ffn.expert_count(), 1, "experts"));
  RETURN_IF_ERROR(CheckRange(share.shared_experts(), ffn.expert_count(), 1, "shared experts"));
  return CheckRange(share.expert_columns(), ffn.expert_width(), cuts.expert_columns,
                    "expert columns");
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
  LayerCuts cuts{.heads = layer.mixer->sharding().cut};
  if (ffn.dense_width() > 0) cuts.dense_columns = CutWeights(ffn.dense.down.type);
  if (!ffn.experts.empty()) cuts.expert_columns = CutWeights(ffn.experts.front().down.type);
  return cuts;
}

absl::Status CheckRanges(const ModelSpec& model, const v1::RankPlan& rank) {
  RETURN_IF_ERROR(CheckLayerCount(model, rank));
  for (int layer = 0; layer < rank.layers_size(); ++layer) {
    const absl::Status status = CheckShare(model.layers[layer], rank.layers(layer));
    if (!status.ok()) return Invalid("in layer %d of the plan, %s", layer, status.message());
  }
  RETURN_IF_ERROR(CheckRange(rank.vocabulary(), model.vocabulary, 1, "vocabulary rows"));
  return CheckRange(EmbeddingRows(rank), model.vocabulary, 1, "embedding rows");
}

absl::Status CheckCoverage(const ModelSpec& model, const v1::Plan& plan) {
  const auto layers = static_cast<int>(model.layers.size());
  std::vector<Interval> vocabulary;
  std::vector<Interval> embedding;
  for (const v1::RankPlan& rank : plan.ranks()) {
    RETURN_IF_ERROR(CheckLayerCount(model, rank));
    vocabulary.push_back(ToInterval(rank.vocabulary()));
    embedding.push_back(ToInterval(EmbeddingRows(rank)));
  }
  RETURN_IF_ERROR(CheckTiling(vocabulary, model.vocabulary, "rows of the vocabulary"));
  RETURN_IF_ERROR(CheckTiling(embedding, model.vocabulary, "rows of the embedding"));
  for (int layer = 0; layer < layers; ++layer) {
    RETURN_IF_ERROR(CheckLayerCoverage(model, plan, layer));
  }
  return absl::OkStatus();
}

}  // namespace yoke
