// The ops that move tokens and rows.
#include "kernels/cpu/cpu_ops.h"
#include "kernels/formats/dequantise.h"

namespace yoke::cpu {
namespace {

int32_t* TokenAt(const TokenTable& table, RowPlace place) {
  return table.tokens + int64_t{place.slot} * table.slot_stride + place.position;
}

}  // namespace

void CpuOps::Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table,
                   int first_token, float scale, Rows out) {
  work_.ForEachRow(batch.rows, [&](int row) {
    const RowPlace place = batch.places[row];
    const std::span<float> values(RowOf(out, row), table.columns);
    const int64_t index = place.slot < 0 ? -1 : int64_t{*TokenAt(tokens, place)} - first_token;
    if (index < 0 || index >= table.rows) {
      std::fill_n(values.data(), out.width, 0.0F);
      return;
    }
    Dequantise(table.type, table.data + index * WeightBytes(table.type, table.columns), values);
    for (float& value : values) value *= scale * table.scale;
    for (int first = table.columns; first < out.width; first += table.columns) {
      std::ranges::copy(values, values.data() + first);
    }
  });
}

void CpuOps::GatherRows(int rows, const int32_t* indices, Rows input, Rows out) {
  for (int row = 0; row < rows; ++row) {
    std::copy_n(RowOf(input, indices[row]), input.width, RowOf(out, row));
  }
}

void CpuOps::AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                          const TokenTable& tokens) {
  for (int row = 0; row < rows; ++row) {
    if (places[row].slot >= 0) TokenAt(tokens, places[row])[1] = sampled[row].token;
  }
}

}  // namespace yoke::cpu
