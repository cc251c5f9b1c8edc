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
// them. `norm` is that of the blend. See op::WeighStreams for the last two.
Residual SinkhornHyperConnection(const LayerReader& part, const TensorView& norm,
                                 StreamUse use = StreamUse::kReadAndWrite, op::Rows given = {},
                                 op::Rows passed = {});

// The streams' sum under fixed weights, for the output head.
using StreamWeights = std::array<float, kMaxResidualStreams>;
inline constexpr StreamWeights kFirstStream = {1};
Residual FixedBlend(const StreamWeights& weights, const TensorView& norm);

// DeepSeek-V4.1's mHC, in which a block reads the streams by the weights that the block before has
// found. The first reads the first stream, and the last leaves its blend there for the output head.
void CarryLaggingWeights(ModelSpec& model);
Residual LaggingHyperConnection(const LayerReader& part, const TensorView& norm, bool is_ffn);

}  // namespace yoke
