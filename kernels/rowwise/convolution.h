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

  // Calls use(f), where f(channel) is the row's result.
  template <class Use>
  YOKE_PORTABLE void ForRow(const BatchRow& row, Use use) const {
    taps <= kMaxTaps / 2 ? ForRow<kMaxTaps / 2>(row, use) : ForRow<kMaxTaps>(row, use);
  }

  // Taps that are missing, or lie before the sequence, read the row itself and count for nothing.
  template <int kTaps, class Use>
  YOKE_PORTABLE void ForRow(const BatchRow& row, Use use) const {
    const float* inputs[kTaps];
    bool counts[kTaps];
    YOKE_UNROLL
    for (int back = 0; back < kTaps; ++back) {
      counts[back] = back < taps && back * spacing <= row.place().position;
      inputs[back] = input.At(row, counts[back] ? back * spacing : 0);
    }
    use([&](int channel) {
      const float* last = weights + int64_t{channel + 1} * taps - 1;
      float sum = 0;
      YOKE_UNROLL
      for (int back = 0; back < kTaps; ++back) {
        const float term = last[counts[back] ? -back : 0] * inputs[back][channel];
        sum += counts[back] ? term : 0;
      }
      return sum;
    });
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
    convolution.ForRow(row, [&](auto result) {
      EachInPiece(team, part, sum.width,
                  [&](int i) { RowOf(sum, row.index)[i] += Silu(result(i)); });
    });
  }
};

}  // namespace yoke::rowwise
