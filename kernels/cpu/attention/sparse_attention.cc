// The indexer's top-k, and sparse attention to the entries that it has chosen.
#include "kernels/sparse_attention.h"

#include <cmath>
#include <functional>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/formats/tile.h"
#include "kernels/sampling_math.h"

namespace yoke::cpu {
namespace {

constexpr int kWidest = std::ranges::max(kSparseHeadDims);
// A task's heads share the reading of each key.
constexpr int kTaskHeads = 4;

// Returns the vector as floats, which may lie in `room`.
const float* Read(const Kernels& kernels, const StoredVector& vector, int width, float* room) {
  if (vector.form == StoredVector::Form::kFloats) {
    return reinterpret_cast<const float*>(vector.values);
  }
  if (vector.form == StoredVector::Form::kHalves) {
    kernels.from_halves(reinterpret_cast<const uint16_t*>(vector.values), width, room);
    return room;
  }
  const auto* codes = reinterpret_cast<const int8_t*>(vector.values);
  for (int first = 0; first < width; first += kKvGroupValues) {
    const float scale = formats::HalfToFloat(vector.scales[first / kKvGroupValues]);
    for (int i = first; i < first + kKvGroupValues; ++i)
      room[i] = scale * static_cast<float>(codes[i]);
  }
  return room;
}

// A softmax-weighted sum that takes one value at a time.
class OnlineSoftmax {
 public:
  void AddSink(float score) { best_ = score, total_ = 1; }

  void Add(const Kernels& kernels, float score, const float* value, int width) {
    if (score > best_) {
      const float decay = std::exp(best_ - score);
      for (int i = 0; i < width; ++i) sum_[i] *= decay;
      total_ *= decay;
      best_ = score;
    }
    const float weight = std::exp(score - best_);
    total_ += weight;
    kernels.add_scaled(value, weight, width, sum_);
  }

  void Finish(int width, float* out) const {
    for (int i = 0; i < width; ++i) out[i] = sum_[i] / total_;
  }

 private:
  float best_ = -INFINITY;
  float total_ = 0;
  alignas(64) float sum_[kWidest] = {};
};

void AttendHeads(const Kernels& kernels, const SparseAttentionProblem& attention,
                 const BatchRow& row, int kv_head, int first_head, int heads) {
  const int width = attention.entries.width;
  const auto query = [&](int i) {
    return RowOf(attention.queries, row.index) + int64_t{first_head + i} * attention.query_stride;
  };
  OnlineSoftmax means[kTaskHeads];
  for (int i = 0; attention.sinks != nullptr && i < heads; ++i) {
    means[i].AddSink(attention.sinks[first_head + i]);
  }
  alignas(64) float rooms[2][kWidest];
  const KeyList list(attention, row);
  for (int index = 0; index < list.size(); ++index) {
    const StoredVector stored = list.At(index, kv_head);
    const float* key = Read(kernels, stored, width, rooms[0]);
    const float* value =
        attention.keys_are_values
            ? key
            : Read(kernels, stored.After(attention.value_offset_bytes()), width, rooms[1]);
    for (int i = 0; i < heads; ++i) {
      means[i].Add(kernels, attention.scale * kernels.dot(query(i), key, width), value, width);
    }
  }
  for (int i = 0; i < heads; ++i) means[i].Finish(width, query(i));
}

float IndexScore(const Kernels& kernels, const IndexerProblem& indexer, int row, const float* key) {
  const int width = indexer.keys.width;
  float score = 0;
  for (int head = 0; head < indexer.heads; ++head) {
    const float match =
        kernels.dot(RowOf(indexer.queries, row) + int64_t{head} * width, key, width);
    const float weight = indexer.weights.data != nullptr ? RowOf(indexer.weights, row)[head] : 1;
    score += weight * std::max(match, 0.0F);
  }
  return score;
}

}  // namespace

TopKIndices CpuOps::IndexerTopK(const Batch& batch, const IndexerProblem& indexer) {
  YOKE_CHECK(indexer.count <= work_.limits.indexer_top_k);
  auto* chosen = work_.At<int32_t>(work_.layout.chosen);
  work_.pool->Run(batch.rows, [&](int row, int thread) {
    const auto [slot, position] = batch.places[row];
    const int visible = slot < 0 ? 0 : indexer.keys.VisibleAt(position);
    if (visible <= indexer.most_unlisted()) return;
    YOKE_CHECK(visible <= work_.limits.indexer_keys);
    auto* ranks = work_.At<uint64_t>(work_.layout.rankings + thread * work_.layout.ranking_bytes);
    alignas(64) float room[kWidest];
    const auto score = [&](int entry) {
      const float* key =
          Read(work_.kernels, indexer.keys.At(slot, entry), indexer.keys.width, room);
      return IndexScore(work_.kernels, indexer, row, key);
    };
    const Contenders contenders(indexer, row, visible);
    for (int i = 0; i < contenders.size(); ++i) ranks[i] = contenders.Rank(i, score);
    std::partial_sort(ranks, ranks + indexer.count, ranks + contenders.size(), std::greater<>());
    if (std::isnan(KeyValue(ranks[0])) && indexer.spoiled.data != nullptr) {
      *RowOf(indexer.spoiled, row) = NAN;
    }
    std::transform(ranks, ranks + indexer.count, chosen + int64_t{row} * indexer.count,
                   [](uint64_t key) { return KeyIndex(key); });
  });
  return indexer.ResultIn(chosen);
}

void CpuOps::SparseAttention(const Batch& batch, const SparseAttentionProblem& attention) {
  const int bundles = DivideUp(std::min(attention.group_size, attention.heads), kTaskHeads);
  work_.pool->Run(batch.rows * attention.kv_heads * bundles, [&](int task, int /*thread*/) {
    const BatchRow row = {task % batch.rows, batch.rows, batch.places};
    const int kv_head = task / batch.rows / bundles;
    const int skipped = task / batch.rows % bundles * kTaskHeads;
    const HeadGroup group(attention, kv_head);
    if (row.place().slot < 0 || skipped >= group.count) return;
    AttendHeads(work_.kernels, attention, row, kv_head, group.first + skipped,
                std::min(kTaskHeads, group.count - skipped));
  });
}

}  // namespace yoke::cpu
