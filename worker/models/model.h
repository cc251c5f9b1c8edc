// The layers between a model's embedding and its head. Each architecture wires its own.
#pragma once

#include <memory>
#include <span>

#include "worker/layers/layer_block.h"

namespace yoke {

// Each row's sequence, up to and with the row's token.
using RowTokens = std::span<const std::span<const int32_t>>;

class Model {
 public:
  virtual ~Model() = default;

  // Precedes each pass on a rank whose layout has rows that the host looks up. The result is valid
  // until the next call, and reaches the layers as Pass::looked_up.
  virtual absl::StatusOr<std::span<const float>> LookUp(RowTokens /*rows*/) {
    return std::span<const float>();
  }

  // These queue the two blocks of a layer, which read and update `pass.residual`. Only the mixer
  // touches what a sequence keeps.
  virtual void RunMixer(const Pass& pass, int layer) const = 0;
  virtual void RunFeedForward(const Pass& pass, int layer) const = 0;

  // Queues all layers. The relay must have come to the first.
  void Run(const Pass& pass) const {
    for (int layer = 0; !pass.relay.has_ended(); ++layer) {
      RunMixer(pass, layer);
      RunFeedForward(pass, layer);
    }
  }
};

using LoadedModel = absl::StatusOr<std::unique_ptr<Model>>;

// Stores the tables of RoPE.
ModelSource MakeSource(const ModelSpec& spec, const WeightsLayout& layout, WeightLoader& loader,
                       const std::vector<int>& cpus);

// Calls the one of the functions below that the registry gives for the architecture.
LoadedModel LoadModel(const ModelSource& source);

LoadedModel LoadLlama(const ModelSource& source);
LoadedModel LoadQwen3Moe(const ModelSource& source);
LoadedModel LoadQwen35Moe(const ModelSource& source);
LoadedModel LoadQwen4Exp(const ModelSource& source);
LoadedModel LoadDeepSeek4(const ModelSource& source);

}  // namespace yoke
