#include "common/base/arithmetic.h"
#include "kernels/cpu/gemm/quantised.h"
#include "kernels/formats/formats.h"

namespace yoke::cpu {
namespace {

constexpr int kSpanGroups = kSpanWeights / kGroupWeights;

void StoreTile(const formats::Tile& tile, int group, WeightSpan& span) {
  for (int half = 0; half < 2; ++half) {
    const int lane = LaneOf(group, half);
    for (int i = 0; i < 4; ++i) span.codes[i][lane] = tile.codes[4 * half + i];
    span.scales[lane] = tile.scale[half];
    span.offsets[lane] = tile.offset[half];
  }
}

template <class Format>
void UnpackBlocks(const uint8_t* block, int groups, WeightSpan* spans) {
  if (groups % kSpanGroups != 0) spans[groups / kSpanGroups] = {};
  for (int first = 0; first < groups; first += formats::kBlockGroups<Format>) {
    PrefetchAhead<formats::kBlockBytes<Format>>(block);
    const auto head = Format::ReadHead(block);
    for (int group = 0; group < formats::kBlockGroups<Format>; ++group) {
      StoreTile(Format::Unpack(Format::ReadGroup(block, group), head, group),
                first % kSpanGroups + group, spans[first / kSpanGroups]);
    }
    block += formats::kBlockBytes<Format>;
  }
}

float Dot(const WeightSpan* weights, const InputSpan* input, int spans) {
  float sum = 0;
  for (int span = 0; span < spans; ++span) {
    const WeightSpan& w = weights[span];
    const InputSpan& x = input[span];
    int32_t products[4 * kSpanLanes] = {};
    for (int i = 0; i < 4; ++i) {
      const auto* w_codes = reinterpret_cast<const int8_t*>(w.codes[i]);
      const auto* x_codes = reinterpret_cast<const int8_t*>(x.codes[i]);
      for (int byte = 0; byte < 4 * kSpanLanes; ++byte) {
        products[byte] += w_codes[byte] * x_codes[byte];
      }
    }
    const int32_t* four = products;
    for (int lane = 0; lane < kSpanLanes; ++lane, four += 4) {
      const auto dot = static_cast<float>(four[0] + four[1] + four[2] + four[3]);
      sum += x.scales[lane] * (w.scales[lane] * dot + w.offsets[lane] * x.sums[lane]);
    }
  }
  return sum;
}

void UnpackRow(const HostMatrix& matrix, int row, WeightSpan* spans) {
  const auto* blocks =
      reinterpret_cast<const uint8_t*>(matrix.data) + row * matrix.row_stride_bytes;
  WithFormat(matrix.type, [&]<class Format>(Format) {
    if constexpr (!IsFloat(Format::kType)) {
      UnpackBlocks<Format>(blocks, matrix.columns / kGroupWeights, spans);
    }
  });
}

}  // namespace

void portable::MultiplyQuantised(const GemmTask& task) {
  auto* weights = static_cast<WeightSpan*>(task.weight_tile);
  const int spans = DivideUp(task.matrix.columns, kSpanWeights);
  for (int output = 0; output < task.outputs; ++output) {
    UnpackRow(task.matrix, task.first_output + output, weights);
    for (int row = 0; row < task.rows; ++row) {
      task.results[row][output] =
          Dot(weights, static_cast<const InputSpan*>(task.inputs[row]), spans);
    }
  }
}

}  // namespace yoke::cpu
