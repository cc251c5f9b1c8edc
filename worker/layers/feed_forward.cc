#include "worker/layers/feed_forward.h"

#include <vector>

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

}  // namespace

Experts ShapeOfExperts(const LayerSpec& layer, const ExpertsShare& share) {
  const GatedSpec& any = layer.experts.front();
  return {.gate = {0, any.gate.type},
          .up = {share.up_in_slot_bytes, any.up.type},
          .down = {share.down_in_slot_bytes, any.down.type},
          .width = share.columns.size()};
}

DenseBlock::DenseBlock(const ModelSpec& model, const DenseShare& share, WeightLoader& loader)
    : norm_(loader.LoadVector(share.norm)),
      epsilon_(model.norm_epsilon),
      gate_(loader.LoadMatrix(share.gate)),
      up_(loader.LoadMatrix(share.up)),
      down_(loader.LoadMatrix(share.down)) {}

void DenseBlock::AddTo(const Pass& pass, float scale) const {
  if (gate_.rows > 0) {
    const int rows = pass.batch.rows;
    const Operand inner = pass.backend.GatedUp(rows, {pass.residual, norm_, epsilon_}, gate_, up_);
    pass.backend.ProjectInto(rows, inner, down_, pass.relay.Term(scale));
  }
  pass.relay.EndBlock();
}

ExpertsBlock::ExpertsBlock(const ModelSpec& model, int layer, const ExpertsShare& share,
                           WeightLoader& loader)
    : layer_(layer),
      norm_(loader.LoadVector(share.norm)),
      epsilon_(model.norm_epsilon),
      router_{loader.LoadMatrix(share.router), model.experts_per_row},
      experts_(LoadExperts(model.layers[layer], share, loader)) {}

void ExpertsBlock::AddTo(const Pass& pass, float scale) const {
  const Normed input = {pass.residual, norm_, epsilon_};
  if (pass.tiers != nullptr) {
    pass.tiers->Mix(layer_, pass.batch, input, router_, pass.relay.Term(scale));
  } else if (experts_.width > 0) {
    MixExperts(pass.backend, pass.batch, pass.backend.Route(pass.batch, input, router_), experts_,
               pass.relay.Term(scale));
  }
  pass.relay.EndBlock();
}

}  // namespace yoke
