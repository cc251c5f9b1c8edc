// Qwen3-MoE: attention, then routed experts. Granite's mixture lacks the norms of the heads, and
// scales what each block adds.
#include <vector>

#include "worker/layers/feed_forward.h"
#include "worker/layers/self_attention.h"
#include "worker/models/model.h"

namespace yoke {
namespace {

class Qwen3Moe final : public Model {
 public:
  explicit Qwen3Moe(const ModelSource& source) : scale_(source.spec.residual_scale) {
    for (int i = 0; i < std::ssize(source.layout.layers); ++i) {
      layers_.push_back({{source, source.layout.layers[i].attention}, {source, i}});
    }
  }

  void RunMixer(const Pass& pass, int layer) const override {
    layers_[layer].attention.AddTo(pass, scale_);
  }

  void RunFeedForward(const Pass& pass, int layer) const override {
    layers_[layer].experts.AddTo(pass, scale_);
  }

 private:
  struct Layer {
    SelfAttention attention;
    ExpertsBlock experts;
  };
  std::vector<Layer> layers_;
  float scale_;
};

}  // namespace

LoadedModel LoadQwen3Moe(const ModelSource& source) { return std::make_unique<Qwen3Moe>(source); }

}  // namespace yoke
