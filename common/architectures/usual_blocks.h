// Reads the blocks that several architectures have, less the norms before them.
#pragma once

#include "common/architectures/model_reader.h"
#include "common/architectures/model_spec.h"

namespace yoke {

AttentionSpec ReadAttention(ModelReader& reader, const ModelSpec& model, const Prefix& layer);

// The router, the experts, and the shared expert if the model has one.
void ReadExperts(ModelReader& reader, const ModelSpec& model, const Prefix& layer, LayerSpec& spec);

// `chosen` is as the file counts it.
IndexShape ReadIndexShape(ModelReader& reader, const ModelSpec& model);

// The tokens that each layer pools into one entry, or 0.
std::vector<int> ReadRatios(ModelReader& reader, const ModelSpec& model);

}  // namespace yoke
