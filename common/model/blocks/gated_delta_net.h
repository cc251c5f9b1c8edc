// Linear attention by the gated delta rule: a short convolution, and then a recurrence whose state
// has a fixed size.
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

enum class OutputGate : uint8_t { kSilu, kSigmoid };

Mixer GatedDeltaNet(const LayerReader& layer, OutputGate gate);

// Whether this layer of a hybrid model is recurrent, and not attention.
bool IsRecurrent(const LayerReader& layer);

}  // namespace yoke
