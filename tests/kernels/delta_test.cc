// GatedDeltaRule, against the rule taken token by token in double precision.
#include <cmath>
#include <numeric>

#include "kernels/rowwise/gated_delta_rule.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

constexpr int kSlots = 5;

class Sequences {
 public:
  Sequences(Device& device, Random& random, double rounding, DeltaRule shape, bool is_kda)
      : device_(device),
        random_(random),
        rounding_(rounding),
        is_kda_(is_kda),
        rule_(shape),
        states_(kSlots) {
    const int floats = shape.value_heads * shape.head_dim * shape.head_dim;
    rule_.state = {reinterpret_cast<std::byte*>(device.FilledRows(kSlots, floats, NAN).data),
                   floats * int64_t{sizeof(float)}};
  }

  void Step(const std::vector<int>& decodes, const std::vector<std::pair<int, int>>& prefills = {},
            const std::vector<StateCheckpoint>& checkpoints = {}) {
    std::vector<int> slots = decodes;
    for (const auto& [slot, count] : prefills) slots.insert(slots.end(), count, slot);
    const int rows = static_cast<int>(slots.size());
    const int gates = (2 * rule_.key_heads + rule_.value_heads) * rule_.head_dim;
    const int retention = gates + 4 * rule_.value_heads;
    const int width = retention + (is_kda_ ? rule_.value_heads * rule_.head_dim : 0);
    std::vector<float> values = RandomNormal(random_, int64_t{rows} * width);
    DeltaRule host = rule_;
    host.heads = {values.data(), width};
    host.gates = ColumnsOf(host.heads, gates);
    if (is_kda_) host.retention = ColumnsOf(host.heads, retention);
    std::vector<RowPlace> places;
    for (int row = 0; row < rows; ++row) Shape(host, row);
    rule_.heads = {device_.Upload(values), width};
    rule_.gates = ColumnsOf(rule_.heads, gates);
    if (is_kda_) rule_.retention = ColumnsOf(rule_.heads, retention);
    for (int row = 0; const int slot : slots) {
      places.push_back({slot, slot < 0 ? 0 : states_[slot].position});
      if (slot >= 0) Advance(host, row, states_[slot]);
      for (const StateCheckpoint& checkpoint : checkpoints) {
        if (checkpoint.row == row) states_[checkpoint.slot] = states_[slot];
      }
      ++row;
    }

    Batch batch = device_.MakeBatch(places, static_cast<int>(decodes.size()));
    batch.checkpoints = checkpoints;
    device_->GatedDeltaRule(batch, rule_);
    const std::vector<float> actual = device_.Download(rule_.heads, rows);
    // Values have a deviation of 1, and keys and queries a length of 1. A result passes through a
    // few rounded products, and the decay keeps older errors from piling up.
    const double tolerance = 30 * rounding_ + 1e-5;
    const auto wrong = std::ranges::mismatch(
        actual, values, [&](float a, float b) { return std::abs(a - b) <= tolerance; });
    EXPECT_TRUE(wrong.in1 == actual.end())
        << "head_dim " << rule_.head_dim << ", row " << (wrong.in1 - actual.begin()) / width
        << " of " << rows << ": " << *wrong.in1 << " is not " << *wrong.in2;
  }

  void Restart(int slot) { states_[slot] = {}; }

 private:
  struct State {
    int position = 0;
    std::vector<double> values;
  };

  // Keys lean the same way, so that the tokens of a chunk correct each other.
  static void Shape(const DeltaRule& rule, int row) {
    for (int head = 0; head < 2 * rule.key_heads; ++head) {
      const std::span<float> vector(RowOf(rule.heads, row) + int64_t{head} * rule.head_dim,
                                    rule.head_dim);
      for (float& value : vector) value += 0.7F;
      const float length =
          std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0F));
      for (float& value : vector) value /= length;
    }
    for (int head = 0; head < rule.value_heads; ++head) {
      rule.Beta(row, head) = rowwise::Sigmoid(rule.Beta(row, head));
      rule.Decay(row, head) =
          -std::exp(rule.Decay(row, head) + static_cast<float>(head % 4 * 2 - 5));
      // Some channels forget so fast that the inverse of a chunk's decay is beyond float32.
      for (int i = 0; rule.decays_by_channel() && i < rule.head_dim; ++i) {
        float& retention = rule.Retention(row, head)[i];
        retention = std::exp(-std::exp(retention + static_cast<float>(i % 5 * 2 - 6)));
      }
    }
  }

  static void Advance(const DeltaRule& rule, int row, State& state) {
    const size_t width = rule.head_dim;
    state.values.resize(rule.value_heads * width * width);
    ++state.position;
    for (size_t line = 0; line < rule.value_heads * width; ++line) {
      const auto head = static_cast<int>(line / width);
      const std::span<double> own(&state.values[line * width], width);
      const float* key = rule.Key(row, head);
      for (size_t i = 0; i < width; ++i) {
        own[i] *= rule.decays_by_channel() ? rule.Retention(row, head)[i]
                                           : std::exp(rule.Decay(row, head));
      }
      float& value = rule.Value(row, head)[line % width];
      const double change =
          rule.Beta(row, head) * (value - std::inner_product(own.begin(), own.end(), key, 0.0));
      for (size_t i = 0; i < width; ++i) own[i] += change * key[i];
      value = static_cast<float>(
          std::inner_product(own.begin(), own.end(), rule.Query(row, head), 0.0));
    }
  }

  Device& device_;
  Random& random_;
  double rounding_;
  bool is_kda_;
  DeltaRule rule_;
  std::vector<State> states_;
};

TEST_P(OpsTest, FollowsTheDeltaRuleThroughChunksAndCheckpoints) {
  Open({.rows = 320, .recurrent_heads = 12, .recurrent_head_dim = 128}, 3);
  for (const DeltaRule& shape : {DeltaRule{.key_heads = 2, .value_heads = 6, .head_dim = 128},
                                 DeltaRule{.key_heads = 2, .value_heads = 12, .head_dim = 64},
                                 DeltaRule{.key_heads = 3, .value_heads = 3, .head_dim = 128},
                                 DeltaRule{.key_heads = 5, .value_heads = 5, .head_dim = 64}}) {
    Sequences sequences(device(), random(), rounding(), shape,
                        shape.key_heads == shape.value_heads);
    sequences.Step({0});
    sequences.Step({-1, 0}, {{1, 16}, {2, 3}});
    sequences.Step({1}, {{2, 200}, {0, 33}}, {{1, 3}, {150, 4}});
    sequences.Step({4, 0, 1}, {{3, 17}});
    sequences.Step({}, {{0, 8}, {1, 2}}, {{0, 2}, {6, 3}, {8, 4}});
    sequences.Step({2, 3, 4}, {{0, 4}});
    sequences.Restart(2);
    sequences.Restart(0);
    sequences.Step({0}, {{2, 5}});
    device().Release();
  }
}

}  // namespace
}  // namespace yoke::testing
