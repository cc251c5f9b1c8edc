// Routers other than top-k with a softmax.
#pragma once

#include "kernels/rowwise/team.h"
#include "kernels/sampling_math.h"

namespace yoke::rowwise {

// Under a rule other than softmax.
YOKE_PORTABLE float ScoreOf(RouterScore rule, float logit) {
  return rule == RouterScore::kSigmoid ? Sigmoid(logit) : sqrtf(Softplus(logit));
}

// Rewrites a router's logits so that top-k with a softmax gives this rule's choices and weights: a
// chosen expert gets the logarithm of its score, and the others next to minus infinity.
struct Rescore {
  static constexpr int kLanes = kBlockLanes;
  Rows logits;
  RouterRule rule;
  ExpertSelection selection;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    const auto [slot, position] = row.place();
    if (slot < 0) return;
    float* scores = RowOf(logits, row.index);
    const auto keep = [&](auto times_chosen) {
      team.Each(logits.width, [&](int i) {
        const auto times = static_cast<float>(times_chosen(i));
        scores[i] = times > 0 || std::isnan(scores[i]) ? logf(times * scores[i]) : -1e30F;
      });
    };
    team.Each(logits.width, [&](int i) {
      const float score = ScoreOf(rule.score, scores[i]);
      scores[i] = std::isnan(Biased(scores, i)) ? NAN : fmaxf(score, 1e-20F);
    });

    if (selection.token_experts != nullptr) {
      const TokenTable& table = selection.tokens;
      const int64_t token = table.tokens[int64_t{slot} * table.slot_stride + position];
      const int32_t* listed = selection.token_experts + token * rule.top_k;
      keep([&](int expert) {
        int times = 0;
        for (int i = 0; i < rule.top_k; ++i) times += listed[i] == expert ? 1 : 0;
        return times;
      });
      return;
    }
    const uint32_t groups = BestGroups(team, scores);
    const int group_size = logits.width / rule.groups;
    const auto key_of = [&](int expert) -> uint64_t {
      if (rule.groups > 1 && (groups >> expert / group_size & 1) == 0) return 0;
      return RankKey(Biased(scores, expert), expert);
    };
    const uint64_t last = KthLargest(team, logits.width, rule.top_k, key_of);
    keep([&](int expert) { return key_of(expert) >= last ? 1 : 0; });
  }

  YOKE_PORTABLE float Biased(const float* scores, int expert) const {
    return selection.bias != nullptr ? scores[expert] + selection.bias[expert] : scores[expert];
  }

  // Of keys that all differ, but for zeros.
  template <class Team, class Key>
  static YOKE_PORTABLE uint64_t KthLargest(Team team, int count, int k, Key key) {
    uint64_t last = ~uint64_t{0};
    for (int i = 0; i < k; ++i) {
      last = team.Max(count, [&](int index) { return key(index) < last ? key(index) : 0; });
    }
    return last;
  }

  // A bit for each group from which experts may be chosen.
  template <class Team>
  YOKE_PORTABLE uint32_t BestGroups(Team team, const float* scores) const {
    if (rule.groups == 1) return 1;
    team.Sync();
    const int size = logits.width / rule.groups;
    const auto key_of = [&](int group) {
      float best = -INFINITY;
      float second = -INFINITY;
      for (int expert = group * size; expert < (group + 1) * size; ++expert) {
        second = fmaxf(second, fminf(best, Biased(scores, expert)));
        best = fmaxf(best, Biased(scores, expert));
      }
      return RankKey(best + second, group);
    };
    uint32_t groups = 0;
    for (int i = 0; i < rule.top_groups; ++i) {
      groups |= 1U << KeyIndex(team.Max(rule.groups, [&](int group) {
                  return (groups >> group & 1) != 0 ? 0 : key_of(group);
                }));
    }
    team.Sync();
    return groups;
  }
};

}  // namespace yoke::rowwise
