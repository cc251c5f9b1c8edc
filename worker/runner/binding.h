// Turns a program's operands into the kernels' views of one pass's memory.
#pragma once

#include <array>

#include "absl/container/inlined_vector.h"
#include "kernels/rowwise/row_op.h"
#include "worker/runner/runner.h"

namespace yoke {

class Binding {
 public:
  explicit Binding(const Pass& pass) : pass_(pass) {}

  // An empty operand gives a null one.
  Rows operator()(const op::Rows& rows) const {
    const Activations& all = pass_.activations;
    const std::array buffers = {Rows(),      all.residual,  all.working,
                                all.carried, all.looked_up, all.output};
    if (rows.empty()) return {};
    float* buffer = buffers[static_cast<size_t>(rows.buffer)].data;
    return {buffer + int64_t{pass_.batch.rows} * rows.offset + rows.column, rows.width};
  }

  const float* operator()(op::Vector vector) const { return Table<float>(vector); }

  template <typename T>
  const T* Table(op::Vector vector) const {
    if (vector.empty()) return nullptr;
    return reinterpret_cast<const T*>(pass_.weights.device + vector.offset_bytes);
  }

  Matrix operator()(const op::Matrix& matrix) const {
    const std::byte* memory = matrix.is_on_host ? pass_.weights.host : pass_.weights.device;
    return {memory + matrix.offset_bytes, matrix.type, matrix.rows, matrix.columns, matrix.scale};
  }

  absl::InlinedVector<Matrix, 8> operator()(const std::vector<op::Matrix>& matrices) const {
    absl::InlinedVector<Matrix, 8> bound;
    for (const op::Matrix& matrix : matrices) bound.push_back((*this)(matrix));
    return bound;
  }

  Normed operator()(const op::Normed& normed) const {
    return {(*this)(normed.rows), (*this)(normed.weights), normed.epsilon, normed.divides};
  }

  Sum operator()(const op::Sum& sum) const { return {(*this)(sum.rows), sum.keep, sum.scale}; }

  KvEntries operator()(const op::PagedCache& cache) const {
    KvLayer layer = pass_.kv;
    layer.base = cache.empty() ? nullptr : layer.base + cache.offset_bytes;
    return {layer, cache.width, cache.ratio};
  }

  SlotState operator()(op::State state) const {
    return {pass_.state.base + state.offset_bytes, pass_.state.slot_stride_bytes};
  }

  History operator()(const op::History& history) const {
    return {(*this)(history.rows), history.width, history.length, (*this)(history.ring)};
  }

  rowwise::Convolution operator()(const op::Convolution& convolution) const {
    return {(*this)(convolution.input), (*this)(convolution.weights), convolution.taps,
            convolution.dilation};
  }

  rowwise::Streams operator()(const op::Streams& streams) const {
    return {(*this)(streams.rows), streams.count, streams.rows.width / streams.count};
  }

  rowwise::Heads operator()(const op::Heads& heads, int head_dim) const {
    return {(*this)(heads.rows), heads.count, head_dim, heads.stride};
  }

  rowwise::Rope operator()(const op::Rope& rope, int head_dim) const {
    return {.frequencies = (*this)(rope.frequencies),
            .count = rope.rotary_dim / 2,
            .first = rope.is_at_end ? head_dim - rope.rotary_dim : 0,
            .pairs = rope.pairs,
            .magnitude = rope.magnitude,
            .row_pairs = rope.row_pairs,
            .column_pairs = rope.column_pairs};
  }

  rowwise::StreamFactors* operator()(const op::StreamFactors& factors) const {
    static_assert(sizeof(rowwise::StreamFactors) == op::StreamFactors::kFloats * sizeof(float));
    return reinterpret_cast<rowwise::StreamFactors*>((*this)(factors.rows).data);
  }

 private:
  const Pass& pass_;
};

}  // namespace yoke
