// The layers between a model's embedding and its head. Each architecture wires its own.
#pragma once

#include <memory>

#include "worker/layers/pass.h"
#include "worker/layers/weight_loader.h"

namespace yoke {

class Model {
 public:
  virtual ~Model() = default;

  // Queues all layers, which read and update `pass.residual`.
  virtual void Run(const Pass& pass) const = 0;
};

// What a rank's share of the layers is loaded from.
struct ModelSource {
  const ModelSpec& spec;
  const WeightsLayout& layout;
  WeightLoader& loader;
  const float* rope_frequencies = nullptr;  // In the back end's memory.
};

// Calls the one of the functions below that the registry gives for `spec.architecture`.
absl::StatusOr<std::unique_ptr<Model>> LoadModel(const ModelSpec& spec, const WeightsLayout& layout,
                                                 WeightLoader& loader);

std::unique_ptr<Model> LoadLlama(const ModelSource& source);
std::unique_ptr<Model> LoadQwen3Moe(const ModelSource& source);

}  // namespace yoke
