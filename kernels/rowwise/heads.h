// Row ops before and after Ops::IndexerTopK and SparseAttention: norms, RoPE, KV writes and gates.
#pragma once

#include "kernels/images.h"
#include "kernels/kv_codes.h"
#include "kernels/rowwise/team.h"
#include "kernels/sparse_attention.h"

namespace yoke::rowwise {

// Rotates 2 * `count` values of a head (its rotary_dim), from `first` on.
struct Rope {
  const float* frequencies = nullptr;  // [count] radians per position.
  int count = 0;
  int first = 0;
  RopePairs pairs = RopePairs::kHalves;
  float magnitude = 1;
  // Interleaved M-RoPE: pairs follow the time, the row and the column in turn, until the last two
  // have this many.
  int row_pairs = 0;
  int column_pairs = 0;

  YOKE_PORTABLE int PositionFor(int pair, const Coordinates& at) const {
    if (pair % 3 == 1 && pair / 3 < row_pairs) return at.row;
    return pair % 3 == 2 && pair / 3 < column_pairs ? at.column : at.time;
  }

  template <class Team>
  YOKE_PORTABLE void Rotate(Team team, float* head, const Coordinates& at) const {
    const bool adjacent = pairs == RopePairs::kAdjacent;
    team.Sync();
    team.Each(count, [&](int i) {
      float* pair = head + first + (adjacent ? 2 * i : i);
      const int partner = adjacent ? 1 : count;
      float sine = 0;
      float cosine = 0;
      sincosf(static_cast<float>(PositionFor(i, at)) * frequencies[i], &sine, &cosine);
      const float x = pair[0] * magnitude;
      const float y = pair[partner] * magnitude;
      pair[0] = x * cosine - y * sine;
      pair[partner] = x * sine + y * cosine;
    });
    team.Sync();
  }
};

// Equal heads in each row.
struct Heads {
  Rows rows;
  int count = 0;
  int width = 0;
  int stride = width;

  YOKE_PORTABLE float* At(int row, int head) const {
    return RowOf(rows, row) + int64_t{head} * stride;
  }
};

// Gives heads an RMS norm and RoPE, in place, and writes those that have `entries` to the KV cache.
// A compressed entry is made at the last position of its block, and rotated as at the first.
struct PrepareHeads {
  static constexpr int kLanes = kWarpLanes;
  static constexpr int kMaxSets = 5;

  struct Set {
    Heads heads;
    bool has_norm = false;
    const float* norm = nullptr;  // Null for ones.
    Rope rope;
    KvEntries entries;
    int first_table = 0;
  };

  float epsilon = 0;
  Set sets[kMaxSets];
  int set_count = 0;
  ImageSpans images;

  void Add(const Set& set) { sets[set_count++] = set; }

  YOKE_PORTABLE int parts() const {
    int count = 0;
    for (const Set& set : sets) count += set.heads.count;
    return count;
  }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int index) const {
    const Set* set = sets;
    while (index >= set->heads.count) index -= (set++)->heads.count;
    const auto [slot, position] = row.place();
    const KvEntries& entries = set->entries;
    if (slot < 0 || (position + 1) % entries.ratio != 0) return;
    const Coordinates at = images.At(slot, position + 1 - entries.ratio);
    const int width = set->heads.width;
    float* head = set->heads.At(row.index, index);
    if (set->has_norm) {
      const float scale = InverseRms(team, head, width, epsilon);
      const float* norm = set->norm;
      Fill(team, head, width,
           [&](int i) { return head[i] * scale * (norm != nullptr ? norm[i] : 1); });
    }
    set->rope.Rotate(team, head, at);
    if (entries.empty()) return;
    Store(team, head, width, entries.At(row, position / entries.ratio, set->first_table + index));
  }

  template <class Team>
  static YOKE_PORTABLE void Store(Team team, const float* head, int width, StoredVector to) {
    if (to.form == StoredVector::Form::kHalves) {
      auto* halves = reinterpret_cast<uint16_t*>(to.values);
      team.Map(
          width, [&](int i) { return head[i]; },
          [&](int i, float value) { halves[i] = FloatToHalf(value); });
      return;
    }
    team.Each(width / kKvGroupValues, [&](int group) {
      const int first = group * kKvGroupValues;
      const KvCoder coder = KvCoder::For(head + first);
      to.scales[group] = coder.scale();
      for (int i = first; i < first + kKvGroupValues; ++i) {
        reinterpret_cast<int8_t*>(to.values)[i] = coder.Code(head[i]);
      }
    });
  }
};

// KV compression. At the last row of each block of `ratio` tokens, writes the block's weighted
// mean. For each value the weights are a softmax of gate + bias, or equal if there is no bias.
//
// A row of `input` has values and then as many gates, from column `first` on. If blocks overlap,
// there are twice as many as `out` takes, and the mean also spans the block before: that gives its
// first halves, and this one its second halves.
struct PoolBlocks {
  static constexpr int kLanes = kWarpLanes;
  History input;
  int first = 0;
  int ratio = 0;
  bool overlaps = false;
  const float* biases = nullptr;  // [ratio][values]
  Rows out;

  YOKE_PORTABLE int parts() const { return out.width / kLanes; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    const auto [slot, position] = row.place();
    if (slot < 0 || (position + 1) % ratio != 0) return;
    team.Each(kLanes, [&](int lane) {
      RowOf(out, row.index)[part * kLanes + lane] = Pool(row, part * kLanes + lane);
    });
  }

  YOKE_PORTABLE float Pool(const BatchRow& row, int index) const {
    constexpr int kBatch = 8;  // Tokens that are read at once.
    constexpr float kNoGate = -1e30F;
    const int position = row.place().position;
    const int width = overlaps ? 2 * out.width : out.width;
    const int tokens = overlaps && position >= ratio ? 2 * ratio : ratio;
    float best = kNoGate;
    float total = 0;
    float sum = 0;
    for (int done = 0; done < tokens; done += kBatch) {
      float values[kBatch];
      float gates[kBatch];
      const float old_best = best;
      YOKE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int back = done + i < tokens ? done + i : 0;
        const int at = overlaps && back < ratio ? out.width + index : index;
        const float* token = input.At(row, back) + first;
        values[i] = token[at];
        gates[i] = biases != nullptr
                       ? token[width + at] + biases[(position - back) % ratio * width + at]
                       : 0;
        if (done + i >= tokens) gates[i] = kNoGate;
        best = fmaxf(best, gates[i]);
      }
      total *= expf(old_best - best);
      sum *= expf(old_best - best);
      YOKE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        total += expf(gates[i] - best);
        sum += expf(gates[i] - best) * values[i];
      }
    }
    return sum / total;
  }
};

// Makes the output projection's operand of heads: undoes RoPE at the row's position, gives them an
// RMS norm, and multiplies them by their activated gates, each as far as that is given.
struct FinishHeads {
  static constexpr int kLanes = kWarpLanes;
  Heads heads;
  Rope rope;
  const float* norm = nullptr;
  float epsilon = 0;
  Heads gates;
  bool gates_by_silu = false;  // Or else by a sigmoid.
  // If this is narrower than all heads, further operands for all rows follow it.
  Operand out;
  int group = 1;  // The heads are this many equal runs, which `out` gets interleaved.

  YOKE_PORTABLE int parts() const { return heads.count; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int index) const {
    float* head = heads.At(row.index, index);
    if (rope.count > 0) rope.Rotate(team, head, {.time = -row.place().position});
    const float scale = norm != nullptr ? InverseRms(team, head, heads.width, epsilon) : 1;
    const float* gate = gates.count > 0 ? gates.At(row.index, index) : nullptr;
    const int64_t first = FirstOf(row, index);
    struct Inputs {
      float value, weight, gate;
    };
    team.Map(
        heads.width,
        [&](int i) {
          return Inputs{head[i], norm != nullptr ? norm[i] : 1, gate != nullptr ? gate[i] : 0};
        },
        [&](int i, Inputs in) {
          const float normed = in.value * scale * in.weight;
          team.Store(
              out, first + i,
              gate != nullptr ? normed * Sigmoid(in.gate) * (gates_by_silu ? in.gate : 1) : normed);
        });
  }

  // Where a head starts in `out`.
  YOKE_PORTABLE int64_t FirstOf(const BatchRow& row, int index) const {
    const int run = heads.count / group;
    const int column = (index % run * group + index / run) * heads.width;
    return IndexIn(out, row, column);
  }
};

}  // namespace yoke::rowwise
