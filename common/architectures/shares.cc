#include "common/architectures/shares.h"

#include <algorithm>
#include <numeric>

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
  std::vector<Interval> heads;
  std::vector<Interval> dense;
  std::vector<Interval> shared;
  std::vector<std::vector<Interval>> columns(model.experts);
  for (const v1::RankPlan& rank : plan.ranks()) {
    const v1::LayerShare& share = rank.layers(layer);
    heads.push_back(ToInterval(share.heads()));
    dense.push_back(ToInterval(share.dense_columns()));
    shared.push_back(ToInterval(share.shared_experts()));
    const Interval experts = ToInterval(share.experts());
    for (int i = std::max(experts.begin, 0); i < std::min(experts.end, model.experts); ++i) {
      columns[i].push_back(ToInterval(share.expert_columns()));
    }
  }
  const std::string where = " of layer " + std::to_string(layer);
  RETURN_IF_ERROR(CheckTiling(heads, model.HeadsOf(layer), "heads" + where));
  RETURN_IF_ERROR(CheckTiling(dense, model.dense_width, "dense columns" + where));
  if (plan.ranks(0).layers(0).has_shared_experts()) {
    RETURN_IF_ERROR(CheckTiling(shared, model.experts, "shared experts" + where));
  }
  for (int i = 0; i < model.experts; ++i) {
    RETURN_IF_ERROR(CheckTiling(columns[i], model.expert_width,
                                "columns of expert " + std::to_string(i) + where));
  }
  return absl::OkStatus();
}

// The fewest units of `width` columns after which `matrix` can be cut.
int UnitsPerCut(const Window& matrix, int width) {
  return std::lcm(CutWeights(matrix.type), width) / width;
}

int HeadCut(const ModelSpec& model, const LayerSpec& spec) {
  if (spec.mixer == MixerKind::kAttention) {
    return UnitsPerCut(spec.attention.output, model.head_width);
  }
  if (spec.mixer == MixerKind::kDelta) {
    const int cut = UnitsPerCut(spec.delta.output, model.delta.head_width);
    return model.delta.key_heads % cut == 0 ? cut : model.delta.key_heads;
  }
  const int groups = model.compressed.output_groups;
  const Window& output = spec.compressed.output_up;
  return model.heads / groups * UnitsPerCut(output, output.columns / groups);
}

}  // namespace

Interval ToInterval(const v1::Range& range) { return {range.begin(), range.end()}; }

const v1::Range& EmbeddingRows(const v1::RankPlan& rank) {
  return rank.has_embedding() ? rank.embedding() : rank.vocabulary();
}

bool HasFeedForward(const v1::LayerShare& share) {
  const auto has = [](const v1::Range& range) { return range.begin() < range.end(); };
  return has(share.dense_columns()) || (has(share.experts()) && has(share.expert_columns()));
}

LayerCuts LegalCuts(const ModelSpec& model, int layer) {
  const LayerSpec& spec = model.layers[layer];
  LayerCuts cuts{.heads = HeadCut(model, spec)};
  if (model.dense_width > 0) cuts.dense_columns = CutWeights(spec.dense.down.type);
  if (model.experts > 0) cuts.expert_columns = CutWeights(spec.experts.front().down.type);
  return cuts;
}

Interval KvHeadsOf(const ModelSpec& model, Interval heads) {
  if (heads.empty()) return {};
  const int group = model.group_size();
  return {heads.begin / group, (heads.end - 1) / group + 1};
}

absl::Status CheckCoverage(const ModelSpec& model, const v1::Plan& plan) {
  const auto layers = static_cast<int>(model.layers.size());
  std::vector<Interval> vocabulary;
  std::vector<Interval> embedding;
  for (const v1::RankPlan& rank : plan.ranks()) {
    if (rank.layers_size() != layers) {
      return Invalid("the plan has %d layers, but the model has %d", rank.layers_size(), layers);
    }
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
