// Qwen3.5-MoE: a delta net or gated attention, then routed experts and a shared one.
#include <vector>

#include "worker/layers/feed_forward.h"
#include "worker/layers/hybrid_mixer.h"
#include "worker/models/model.h"

namespace yoke {
namespace {

class Qwen35Moe final : public Model {
 public:
  explicit Qwen35Moe(const ModelSource& source) {
    for (int i = 0; i < std::ssize(source.layout.layers); ++i) {
      layers_.push_back({LoadHybridMixer(source, i), {source, i}});
    }
  }

  void RunMixer(const Pass& pass, int layer) const override { layers_[layer].mixer->AddTo(pass); }

  void RunFeedForward(const Pass& pass, int layer) const override {
    layers_[layer].experts.AddTo(pass);
  }

 private:
  struct Layer {
    std::unique_ptr<LayerBlock> mixer;
    ExpertsBlock experts;
  };
  std::vector<Layer> layers_;
};

}  // namespace

LoadedModel LoadQwen35Moe(const ModelSource& source) { return std::make_unique<Qwen35Moe>(source); }

}  // namespace yoke
