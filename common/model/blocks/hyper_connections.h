// Hyper-connections: the residual is several streams, of which a block reads a learned blend.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

// Sets `model.streams`.
void ReadStreamCount(ModelReader& file, ModelSpec& model);

// Before the output head, the streams are only read.
enum class StreamUse : uint8_t { kReadAndWrite, kRead };

// In both, `prefix` starts the full names of the tensors.

// A gate for each value of each stream, made through a low rank. It includes the block's norm.
std::shared_ptr<const HyperConnection> GatedHyperConnection(
    const LayerReader& layer, const std::string& prefix, StreamUse use = StreamUse::kReadAndWrite);

// Manifold-constrained (mHC): a weight for each stream, and a doubly stochastic matrix that mixes
// them.
std::shared_ptr<const HyperConnection> SinkhornHyperConnection(
    const LayerReader& layer, const std::string& prefix, StreamUse use = StreamUse::kReadAndWrite);

}  // namespace yoke
