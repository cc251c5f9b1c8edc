// Routing by RootSoftplus.
#pragma once

#include "kernels/rowwise/team.h"
#include "kernels/sampling_math.h"

namespace yoke::rowwise {

// Rewrites a router's logits so that the usual rule gives this one's choices and weights: a chosen
// expert gets the logarithm of its score, and the others next to minus infinity.
struct Rescore {
  static constexpr int kLanes = kWarpLanes;
  Rows logits;
  int experts_per_row = 0;
  RootSoftplus rule;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    const auto [slot, position] = row.place();
    if (slot < 0) return;
    float* scores = RowOf(logits, row.index);
    const auto keep = [&](auto times_chosen) {
      team.Each(logits.width, [&](int i) {
        const auto times = static_cast<float>(times_chosen(i));
        scores[i] = times > 0 ? logf(times * scores[i]) : -1e30F;
      });
    };
    team.Each(logits.width, [&](int i) { scores[i] = fmaxf(sqrtf(Softplus(scores[i])), 1e-20F); });

    if (rule.token_experts != nullptr) {
      const int64_t token = rule.tokens.tokens[int64_t{slot} * rule.tokens.slot_stride + position];
      const int32_t* listed = rule.token_experts + token * experts_per_row;
      keep([&](int expert) {
        int times = 0;
        for (int i = 0; i < experts_per_row; ++i) times += listed[i] == expert ? 1 : 0;
        return times;
      });
      return;
    }
    const auto key_of = [&](int expert) {
      return RankKey(scores[expert] + rule.bias[expert], expert);
    };
    uint64_t last = ~uint64_t{0};
    for (int i = 0; i < experts_per_row; ++i) {
      last = team.Max(logits.width,
                      [&](int expert) { return key_of(expert) < last ? key_of(expert) : 0; });
    }
    keep([&](int expert) { return key_of(expert) >= last ? 1 : 0; });
  }
};

}  // namespace yoke::rowwise
