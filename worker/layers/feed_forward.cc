#include "worker/layers/feed_forward.h"

#include <vector>

#include "kernels/rowwise/row_op.h"
#include "worker/tiers/tiers.h"

namespace yoke {
namespace {

Experts LoadExperts(const LayerSpec& layer, const ExpertsShare& share, WeightLoader& loader) {
  if (share.experts.empty() || share.has_tiers) return {};
  std::vector<const std::byte*> slots(layer.experts.size());
  int64_t slot = share.slots_offset_bytes;
  for (int id = share.experts.begin; id < share.experts.end; ++id, slot += share.slot_bytes) {
    const GatedSpec expert = layer.experts[id].Cut(share.columns);
    slots[id] = loader.LoadMatrix({expert.gate, slot}).data;
    loader.LoadMatrix({expert.up, slot + share.up_in_slot_bytes});
    loader.LoadMatrix({expert.down, slot + share.down_in_slot_bytes});
  }
  Experts experts = ShapeOfExperts(layer, share);
  experts.slots = loader.Store<const std::byte*>(slots, share.table_offset_bytes);
  return experts;
}

Router LoadRouter(const ModelSource& source, const ExpertsShare& share) {
  const float* bias = source.loader.LoadVector(share.router_bias);
  const int32_t* token_experts = source.loader.LoadIndices(share.token_experts);
  return {source.loader.LoadMatrix(share.router),
          source.spec.experts_per_row,
          {bias != nullptr || token_experts != nullptr, bias, token_experts}};
}

// A rank may hold only a part of the shared expert.
const Placed& NormOf(const LayerLayout& layer) {
  return layer.experts.router.source.empty() ? layer.dense.norm : layer.experts.norm;
}

}  // namespace

Experts ShapeOfExperts(const LayerSpec& layer, const ExpertsShare& share) {
  const GatedSpec& any = layer.experts.front();
  return {.gate = {0, any.gate.type},
          .up = {share.up_in_slot_bytes, any.up.type},
          .down = {share.down_in_slot_bytes, any.down.type},
          .width = share.columns.size(),
          .limit = layer.expert_limit};
}

DenseBlock::DenseBlock(const ModelSource& source, int layer)
    : DenseBlock(source, source.layout.layers[layer].dense, source.spec.layers[layer].dense_limit) {
}

DenseBlock::DenseBlock(const ModelSource& source, const DenseShare& share, float limit)
    : LayerBlock(source, share.norm),
      gate_(source.loader.LoadMatrix(share.gate)),
      up_(source.loader.LoadMatrix(share.up)),
      down_(source.loader.LoadMatrix(share.down)),
      output_gate_(source.loader.LoadVector(share.output_gate)),
      limit_(limit) {}

void DenseBlock::Run(const Pass& pass, const Normed& input, const Sum& out) const {
  const Operand inner = pass.backend.GatedUp(pass.batch.rows, input, gate_, up_, limit_);
  if (output_gate_ != nullptr) {
    pass.backend.Apply(pass.batch, rowwise::GateOperand{input.rows, output_gate_, inner});
  }
  pass.backend.ProjectInto(pass.batch.rows, inner, down_, out);
}

ExpertsBlock::ExpertsBlock(const ModelSource& source, int layer)
    : LayerBlock(source, NormOf(source.layout.layers[layer])),
      layer_(layer),
      router_(LoadRouter(source, source.layout.layers[layer].experts)),
      experts_(LoadExperts(source.spec.layers[layer], source.layout.layers[layer].experts,
                           source.loader)),
      routed_scale_(source.spec.experts_scale),
      has_shared_(source.spec.dense_width > 0),
      shared_(source, layer) {}

bool ExpertsBlock::RunRouted(const Pass& pass, const Normed& input, const Sum& out) const {
  Router router = router_;
  router.scores.tokens = pass.tokens;
  if (pass.tiers != nullptr) return pass.tiers->Mix(layer_, pass.batch, input, router, out);
  if (experts_.width == 0) return false;
  MixExperts(pass.backend, pass.batch, pass.backend.Route(pass.batch, input, router), experts_,
             out);
  return true;
}

// The shared expert comes last, while the host computes the experts that the cache has missed.
void ExpertsBlock::Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const {
  Normed normed = Norm(input);
  if (has_shared_ && input.data == out.rows.data) {
    const Rows copy = working.Take(input.width);
    pass.backend.Apply(pass.batch, rowwise::Normalise{normed, copy});
    normed = {.rows = copy, .divides = false};
  }
  const Sum routed = {out.rows, out.keep, out.scale * routed_scale_};
  const bool has_routed = RunRouted(pass, normed, routed);
  if (shared_.is_held()) shared_.Run(pass, normed, {out.rows, out.keep || has_routed, out.scale});
  if (has_routed && pass.tiers != nullptr) pass.tiers->FinishMix(pass.batch, routed);
}

}  // namespace yoke
