// Linear attention by the gated delta rule: a short convolution, and then a recurrence whose state
// has a fixed size.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

enum class OutputGate : uint8_t { kSilu, kSigmoid };

Mixer GatedDeltaNet(const LayerReader& layer, OutputGate gate);

// Kimi delta attention (KDA), in which each key channel has a decay of its own. The decays and the
// output's gates come through a low rank.
Mixer KimiDeltaAttention(const LayerReader& layer);

// Whether this layer of a hybrid model is recurrent, and not attention.
bool IsRecurrent(const LayerReader& layer);

}  // namespace yoke
