// The row ops of the vision encoder. A batch's rows are an image's patches from `first` on.
#pragma once

#include "kernels/images.h"
#include "kernels/kv_codes.h"
#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

// Makes an operand of each patch's pixels, channel after channel: (value / 255 - mean) / deviation.
struct CutPatches {
  static constexpr int kLanes = kWarpLanes;
  const uint8_t* pixels = nullptr;  // Row after row, with each pixel's channels side by side.
  ImageGrid grid;
  int first = 0;
  int side = 0;  // Of a patch.
  float means[kImageChannels] = {};
  float deviations[kImageChannels] = {};
  Operand out;

  YOKE_PORTABLE static int parts() { return kImageChannels; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int channel) const {
    const int64_t stride = int64_t{grid.width} * kTokenSidePatches * side;
    const int patch = first + row.index;
    const int64_t corner = (grid.RowOfPatch(patch) * stride + grid.ColumnOfPatch(patch)) * side;
    const int area = side * side;
    Fill(team, out, (int64_t{row.index} * kImageChannels + channel) * area, area, [&](int i) {
      const int64_t pixel = corner + i / side * stride + i % side;
      const float value = pixels[pixel * kImageChannels + channel];
      return (value / 255 - means[channel]) / deviations[channel];
    });
  }
};

// Gives each patch its bilinear sample of a square table of rows, which is stretched over the image
// from corner to corner.
struct PlacePatches {
  static constexpr int kLanes = kBlockLanes;
  const float* table = nullptr;
  int side = 0;  // At least 2.
  ImageGrid grid;
  int first = 0;
  Rows out;

  YOKE_PORTABLE static int parts() { return 1; }

  struct Between {
    int low;
    float share;  // Of the next one.
  };

  YOKE_PORTABLE Between Locate(int index, int tokens) const {
    const int steps = tokens * kTokenSidePatches - 1;
    const int low = index < steps ? index * (side - 1) / steps : side - 2;
    return {low, static_cast<float>(index * (side - 1) - low * steps) / static_cast<float>(steps)};
  }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    const Between y = Locate(grid.RowOfPatch(first + row.index), grid.height);
    const Between x = Locate(grid.ColumnOfPatch(first + row.index), grid.width);
    const float* upper = table + (int64_t{y.low} * side + x.low) * out.width;
    const float* lower = upper + int64_t{side} * out.width;
    Fill(team, RowOf(out, row.index), out.width, [&](int i) {
      const float above = upper[i] + (upper[out.width + i] - upper[i]) * x.share;
      const float below = lower[i] + (lower[out.width + i] - lower[i]) * x.share;
      return above + (below - above) * y.share;
    });
  }
};

// If `out` is several times as wide as `input`, each of its rows takes as many, side by side.
struct LayerNorm {
  static constexpr int kLanes = kBlockLanes;
  Rows input;
  const float* scales = nullptr;
  const float* biases = nullptr;
  float epsilon = 0;
  Operand out;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    Fill(team, out, int64_t{row.index} * input.width, input.width,
         LayerNormOf(team, RowOf(input, row.index), input.width, scales, biases, epsilon));
  }
};

// Makes an operand of GELU(input + bias), and of zeros after that.
struct Gelu {
  static constexpr int kLanes = kBlockLanes;
  Rows input;
  const float* biases = nullptr;
  bool is_exact = false;  // Or else the usual approximation with tanh.
  Operand out;

  YOKE_PORTABLE int parts() const { return PiecesOf(out.width); }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    EachInPiece(team, part, out.width, [&](int i) {
      const float x = i < input.width ? RowOf(input, row.index)[i] + biases[i] : 0;
      const float share = is_exact ? (1 + erff(x * 0.70710678F)) / 2
                                   : Sigmoid(1.59576912F * (x + 0.044715F * x * x * x));
      team.Store(out, int64_t{row.index} * out.width + i, x * share);
    });
  }
};

// Each row of `qkv` holds its queries, then its keys, then its values. Adds their biases, applies
// 2-D RoPE to the first two, and stores all three. Value i of a head pairs with value i + head_dim
// / 2. Half of the pairs rotate by the patch's row and half by its column, each with RoPE's usual
// frequencies.
struct StorePatchHeads {
  static constexpr int kLanes = kWarpLanes;
  static constexpr float kBase = 10000;
  Rows qkv;
  const float* biases = nullptr;
  ImageGrid grid;
  int first = 0;
  PatchHeads heads;

  YOKE_PORTABLE int parts() const { return heads.count; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int head) const {
    const int patch = first + row.index;
    const int half = heads.width / 2;
    const int quarter = half / 2;
    const float* values = RowOf(qkv, row.index);
    team.Each(half, [&](int i) {
      const int place = i < quarter ? grid.RowOfPatch(patch) : grid.ColumnOfPatch(patch);
      const float exponent = static_cast<float>(i % quarter) / static_cast<float>(quarter);
      float sine = 0;
      float cosine = 0;
      sincosf(static_cast<float>(place) * powf(kBase, -exponent), &sine, &cosine);
      for (int kind = 0; kind < PatchHeads::kKinds; ++kind) {
        const int at = (kind * heads.count + head) * heads.width + i;
        const float x = values[at] + biases[at];
        const float y = values[at + half] + biases[at + half];
        const bool turns = kind != PatchHeads::kValues;
        heads.At(kind, head, patch, i) = FloatToHalf(turns ? x * cosine - y * sine : x);
        heads.At(kind, head, patch, i + half) = FloatToHalf(turns ? x * sine + y * cosine : y);
      }
    });
  }
};

// Fills each row of `out` with copies of that of `input`.
struct RepeatRows {
  static constexpr int kLanes = kBlockLanes;
  Rows input, out;

  YOKE_PORTABLE int parts() const { return out.width / input.width; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    Fill(team, RowOf(out, row.index) + int64_t{part} * input.width, input.width,
         [&](int i) { return RowOf(input, row.index)[i]; });
  }
};

}  // namespace yoke::rowwise
