// Which weights a rank loads, and where they go.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/program/operands.h"
#include "common/program/tensor_view.h"

namespace yoke {

enum class Axis : uint8_t { kRows, kColumns };

// One tensor view, or several that are joined as they load.
struct WeightSource {
  WeightSource(const TensorView& view) : whole(view) {}  // NOLINT(google-explicit-constructor)

  // The views must have one type and one scale. Empty ones count for nothing.
  static WeightSource Join(Axis axis, std::vector<TensorView> views);
  // Some ranges of one view, in the given order.
  static WeightSource Gather(Axis axis, const TensorView& view, std::span<const Interval> ranges);
  // With zeros, to the whole groups that kernels read. Only a matrix of floats can lack some.
  static WeightSource Padded(const TensorView& view);

  // If there are pieces, `whole` is only the shape of a matrix of zeros that they are put into:
  // side by side if they have all of its rows, and else one below the other.
  TensorView whole;
  std::vector<TensorView> pieces;
};

struct WeightLoad {
  enum class Form : uint8_t { kMatrix, kHostMatrix, kFloats, kIntegers };

  WeightSource source;
  Form form = Form::kMatrix;
  float scale = 1;  // Of floats.
  int64_t offset_bytes = 0;
};

// The matrices of a dense feed-forward block, or of one expert.
struct FfnWeights {
  TensorView gate, up, down;

  // Only these columns of the inner width.
  FfnWeights Cut(Interval columns) const {
    return {gate.CutRows(columns), up.CutRows(columns), down.CutColumns(columns)};
  }
};

// A rank's part of one layer's routed experts.
struct ExpertShard {
  std::span<const FfnWeights> all;  // In the model, which must be alive to read them.
  Interval held;
  Interval shared;  // What the rank computes on the shared prompt path.
  Interval columns;
  FfnWeights biases;  // For those columns, in float32, with a row for each expert. May be empty.
  FfnWeights scales;  // In float32, one for each expert. Any may be empty.
  SwiGluForm activation;
  op::ExpertSlot slot;
  op::Vector table;  // Empty if they are offloaded, and so no part of the weights' allocation.
  int64_t slots_offset_bytes = 0;
};

struct WeightsLayout {
  std::vector<WeightLoad> loads;
  std::vector<ExpertShard> experts;  // By layer.
  ExpertShard draft_experts;         // Of the MTP head, which are never offloaded.
  int64_t bytes = 0;                 // On the device.
  int64_t host_bytes = 0;            // In page-locked RAM.

  // Of all the experts that the rank holds in the layers, wherever they lie.
  int64_t ExpertBytes() const;
};

}  // namespace yoke
