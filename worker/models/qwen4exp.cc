// Qwen3.8-Flash-Next: the blocks of Qwen3.5-MoE on several streams, and an n-gram table.
#include <vector>

#include "worker/layers/feed_forward.h"
#include "worker/layers/hybrid_mixer.h"
#include "worker/layers/ngram_block.h"
#include "worker/layers/stream_link.h"
#include "worker/models/model.h"
#include "worker/ngram_table.h"

namespace yoke {
namespace {

class Qwen4Exp final : public Model {
 public:
  absl::Status Load(const ModelSource& source) {
    for (int i = 0; const LayerLayout& share : source.layout.layers) {
      layers_.push_back({{source, share.ngrams},
                         {source, share.mixer_streams},
                         LoadHybridMixer(source, i),
                         {source, share.feed_forward_streams},
                         {source, i}});
      if (layers_[i++].ngrams.is_held()) {
        ASSIGN_OR_RETURN(table_, NgramTable::Open(source.spec, source.cpus));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::span<const float>> LookUp(RowTokens rows) override {
    return table_->LookUp(rows);
  }

  void RunMixer(const Pass& pass, int layer) const override {
    layers_[layer].ngrams.AddTo(pass);
    layers_[layer].mixer_streams.AddTo(pass, *layers_[layer].mixer);
  }

  void RunFeedForward(const Pass& pass, int layer) const override {
    layers_[layer].expert_streams.AddTo(pass, layers_[layer].experts);
  }

 private:
  struct Layer {
    NgramBlock ngrams;
    StreamLink mixer_streams;
    std::unique_ptr<LayerBlock> mixer;
    StreamLink expert_streams;
    ExpertsBlock experts;
  };
  std::vector<Layer> layers_;
  std::unique_ptr<NgramTable> table_;
};

}  // namespace

LoadedModel LoadQwen4Exp(const ModelSource& source) {
  auto model = std::make_unique<Qwen4Exp>();
  RETURN_IF_ERROR(model->Load(source));
  return model;
}

}  // namespace yoke
