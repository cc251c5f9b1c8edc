// Causal depthwise convolutions.
#pragma once

#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

// The last tap is the row's own, and the others lie `spacing` positions apart before it.
struct Convolution {
  History input;
  const float* weights = nullptr;  // [channels][taps]
  int taps = 0;
  int spacing = 1;

  YOKE_PORTABLE float At(const BatchRow& row, int channel) const {
    float sum = 0;
    for (int tap = 0; tap < taps; ++tap) {
      const int back = (taps - 1 - tap) * spacing;
      if (back > row.place().position) continue;
      sum += weights[channel * taps + tap] * input.At(row, back)[channel];
    }
    return sum;
  }
};

// sum += SiLU(convolution)
struct AddConvolution {
  static constexpr int kLanes = kBlockLanes;
  Convolution convolution;
  Rows sum;

  YOKE_PORTABLE int parts() const { return PiecesOf(sum.width); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    if (row.place().slot < 0) return;
    EachInPiece(team, part, sum.width,
                [&](int i) { RowOf(sum, row.index)[i] += Silu(convolution.At(row, i)); });
  }
};

}  // namespace yoke::rowwise
