// Llama: attention, then a dense block. Qwen3 adds only the norms of its heads, and Granite scales.
#include <vector>

#include "worker/layers/feed_forward.h"
#include "worker/layers/self_attention.h"
#include "worker/models/model.h"

namespace yoke {
namespace {

class Llama final : public Model {
 public:
  explicit Llama(const ModelSource& source) : scale_(source.spec.residual_scale) {
    for (int i = 0; i < std::ssize(source.layout.layers); ++i) {
      layers_.push_back({{source, source.layout.layers[i].attention}, {source, i}});
    }
  }

  void RunMixer(const Pass& pass, int layer) const override {
    layers_[layer].attention.AddTo(pass, scale_);
  }

  void RunFeedForward(const Pass& pass, int layer) const override {
    layers_[layer].dense.AddTo(pass, scale_);
  }

 private:
  struct Layer {
    SelfAttention attention;
    DenseBlock dense;
  };
  float scale_;
  std::vector<Layer> layers_;
};

}  // namespace

LoadedModel LoadLlama(const ModelSource& source) { return std::make_unique<Llama>(source); }

}  // namespace yoke
