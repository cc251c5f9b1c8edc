// The gated delta rule (Yang, Kautz and Hatamizadeh, 2024).
#pragma once

#include "kernels/rowwise/convolution.h"

namespace yoke {

// For each value head j, with the query q and the key k of head j % key_heads, Ops::GatedDeltaRule
// takes the rows of a sequence in turn:
//
//   S = exp(decay) S;  S += beta (v - S k) k';  v = S q
//
// In Kimi delta attention (KDA), each key channel has a decay of its own: S = S diag(retention).
struct DeltaRule {
  Rows heads;  // All queries, all keys, then all values.
  Rows gates;  // Each value head's beta, then each one's decay.
  int key_heads = 0;
  int value_heads = 0;
  int head_dim = 0;  // One of kHeadDims.
  SlotState state;   // [value heads][values][keys]
  // Only in KDA, which has a key head for each value head, and no decays among its `gates`.
  Rows retention;  // [value heads][keys]

  YOKE_PORTABLE bool decays_by_channel() const { return retention.data != nullptr; }

  YOKE_PORTABLE float* Query(int row, int head) const {
    return RowOf(heads, row) + int64_t{head % key_heads} * head_dim;
  }
  YOKE_PORTABLE float* Key(int row, int head) const {
    return Query(row, head) + int64_t{key_heads} * head_dim;
  }
  YOKE_PORTABLE float* Value(int row, int head) const {
    return RowOf(heads, row) + int64_t{2 * key_heads + head} * head_dim;
  }
  YOKE_PORTABLE float& Beta(int row, int head) const { return RowOf(gates, row)[head]; }
  YOKE_PORTABLE float& Decay(int row, int head) const { return Beta(row, value_heads + head); }
  YOKE_PORTABLE float* Retention(int row, int head) const {
    return RowOf(retention, row) + int64_t{head} * head_dim;
  }
  YOKE_PORTABLE float* StateOf(int slot, int head, int value = 0) const {
    return state.Of(slot) + int64_t{head * head_dim + value} * head_dim;
  }
};

namespace rowwise {

// Fills the rule's heads with SiLU(convolution), and brings keys to length 1 and queries to
// 1 / sqrt(head_dim). Its gates b and a become sigmoid(b) and rate * softplus(a + bias).
// In KDA, each channel has an a and a bias, and its retention becomes the exponential of its decay.
struct PrepareDelta {
  static constexpr int kLanes = kWarpLanes;
  DeltaRule rule;
  Convolution convolution;
  const float* rates = nullptr;
  const float* biases = nullptr;
  float decay_limit = kNoLimit;  // If given, KDA's decay is -limit * sigmoid(-rate * (a + bias)).

  YOKE_PORTABLE float DecayOf(float rate, float input) const {
    return decay_limit < kNoLimit ? -decay_limit * Sigmoid(-rate * input) : rate * Softplus(input);
  }

  YOKE_PORTABLE int parts() const { return 2 * rule.key_heads + rule.value_heads; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    if (row.place().slot < 0) return;
    const int first = part * rule.head_dim;
    float* out = RowOf(rule.heads, row.index) + first;
    convolution.ForRow(row, [&](auto result) {
      team.Map(
          rule.head_dim, [&](int i) { return result(first + i); },
          [&](int i, float sum) { out[i] = Silu(sum); });
    });
    if (const int head = part - 2 * rule.key_heads; head >= 0) {
      team.Once([&] {
        rule.Beta(row.index, head) = Sigmoid(rule.Beta(row.index, head));
        if (rule.decays_by_channel()) return;
        float& decay = rule.Decay(row.index, head);
        decay = DecayOf(rates[head], decay + biases[head]);
      });
      if (!rule.decays_by_channel()) return;
      float* retention = rule.Retention(row.index, head);
      team.Map(
          rule.head_dim, [&](int i) { return retention[i] + biases[head * rule.head_dim + i]; },
          [&](int i, float input) { retention[i] = expf(DecayOf(rates[head], input)); });
      return;
    }
    const float squares = team.Sum(rule.head_dim, [&](int i) { return out[i] * out[i]; });
    const auto stretch = static_cast<float>(part < rule.key_heads ? rule.head_dim : 1);
    const float scale = 1 / sqrtf((squares + 1e-6F) * stretch);
    Fill(team, out, rule.head_dim, [&](int i) { return out[i] * scale; });
  }
};

// The recurrence for decode rows. A part is one value of one head.
struct StepDelta {
  static constexpr int kLanes = kWarpLanes;
  DeltaRule rule;

  YOKE_PORTABLE int parts() const { return rule.value_heads * rule.head_dim; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    const auto [slot, position] = row.place();
    if (slot < 0) return;
    const int head = part / rule.head_dim;
    float* __restrict state = rule.StateOf(slot, head, part % rule.head_dim);
    const float* __restrict key = rule.Key(row.index, head);
    const float* __restrict query = rule.Query(row.index, head);
    float& value = rule.Value(row.index, head)[part % rule.head_dim];
    const float given = value;
    const float beta = rule.Beta(row.index, head);
    const float kept = rule.decays_by_channel() ? 1 : expf(rule.Decay(row.index, head));
    if (position == 0) team.Each(rule.head_dim, [&](int i) { state[i] = 0; });
    if (rule.decays_by_channel()) {
      const float* __restrict retention = rule.Retention(row.index, head);
      Fill(team, state, rule.head_dim, [&](int i) { return state[i] * retention[i]; });
    }
    const float known = kept * team.Sum(rule.head_dim, [&](int i) { return state[i] * key[i]; });
    const auto next = [&](int i) { return kept * state[i] + beta * (given - known) * key[i]; };
    const float result = team.Sum(rule.head_dim, [&](int i) { return next(i) * query[i]; });
    Fill(team, state, rule.head_dim, next);
    team.Once([&] { value = result; });
  }
};

}  // namespace rowwise
}  // namespace yoke
