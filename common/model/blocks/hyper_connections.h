// Hyper-connections: the residual is several streams, of which a block reads a learned blend.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

// Sets `model.streams`.
void ReadStreamCount(ModelReader& file, ModelSpec& model);

// Before the output head, the streams are only read.
enum class StreamUse : uint8_t { kReadAndWrite, kRead };

// A gate for each value of each stream, made through a low rank. It includes the block's norm.
Residual GatedHyperConnection(const LayerReader& part, StreamUse use = StreamUse::kReadAndWrite);

// Manifold-constrained (mHC): a weight for each stream, and a doubly stochastic matrix that mixes
// them. `norm` is that of the blend.
Residual SinkhornHyperConnection(const LayerReader& part, const TensorView& norm,
                                 StreamUse use = StreamUse::kReadAndWrite);

}  // namespace yoke
