// DeepSeek-V4: compressed attention, then routed experts and a shared one, on several streams.
#include <vector>

#include "worker/layers/compressed_attention.h"
#include "worker/layers/feed_forward.h"
#include "worker/layers/stream_link.h"
#include "worker/models/model.h"

namespace yoke {
namespace {

class DeepSeek4 final : public Model {
 public:
  explicit DeepSeek4(const ModelSource& source) {
    for (int i = 0; const LayerLayout& share : source.layout.layers) {
      layers_.push_back({{source, share.mixer_streams},
                         {source, share.compressed},
                         {source, share.feed_forward_streams},
                         {source, i++}});
    }
  }

  void RunMixer(const Pass& pass, int layer) const override {
    layers_[layer].attention_streams.AddTo(pass, layers_[layer].attention);
  }

  void RunFeedForward(const Pass& pass, int layer) const override {
    layers_[layer].expert_streams.AddTo(pass, layers_[layer].experts);
  }

 private:
  struct Layer {
    StreamLink attention_streams;
    CompressedAttention attention;
    StreamLink expert_streams;
    ExpertsBlock experts;
  };
  std::vector<Layer> layers_;
};

}  // namespace

LoadedModel LoadDeepSeek4(const ModelSource& source) { return std::make_unique<DeepSeek4>(source); }

}  // namespace yoke
