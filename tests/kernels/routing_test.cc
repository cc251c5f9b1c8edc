// The routers whose scores are no softmax, against a plain statement of each rule.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/rowwise/row_op.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

std::vector<int> Best(const std::vector<double>& values, int count) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return values[a] > values[b]; });
  order.resize(count);
  return order;
}

// Each expert's weight before normalisation, or 0 if it is not chosen.
std::vector<double> Weights(std::span<const float> logits, std::span<const float> bias,
                            const RouterRule& rule) {
  std::vector<double> scores;
  std::vector<double> biased;
  for (size_t i = 0; i < logits.size(); ++i) {
    const double logit = logits[i];
    scores.push_back(rule.score == RouterScore::kSigmoid ? 1 / (1 + std::exp(-logit))
                                                         : std::sqrt(std::log1p(std::exp(logit))));
    biased.push_back(scores[i] + (bias.empty() ? 0 : bias[i]));
  }
  const int size = static_cast<int>(logits.size()) / rule.groups;
  std::vector<double> group_scores;
  for (auto first = biased.begin(); first != biased.end(); first += size) {
    const std::vector<int> two = Best({first, first + size}, 2);
    group_scores.push_back(first[two[0]] + first[two[1]]);
  }
  const std::vector<int> groups = Best(group_scores, rule.top_groups);
  for (int i = 0; i < std::ssize(biased); ++i) {
    if (std::ranges::count(groups, i / size) == 0) biased[i] = -HUGE_VAL;
  }
  std::vector<double> weights(logits.size());
  for (const int expert : Best(biased, rule.top_k)) weights[expert] = scores[expert];
  return weights;
}

TEST_P(OpsTest, RoutesByEachScoreWithABiasAndGroups) {
  constexpr int kRows = 9;
  constexpr int kExperts = 160;
  const Batch batch = device().MakeBatch(std::vector(kRows, RowPlace{0, 0}), kRows);
  for (const RouterRule& rule : {RouterRule{8, RouterScore::kSigmoid},
                                 {6, RouterScore::kSqrtSoftplus},
                                 {8, RouterScore::kSigmoid, 8, 3},
                                 {10, RouterScore::kSigmoid, 32, 2}}) {
    for (const int biases : {0, kExperts}) {
      const std::vector<float> logits = RandomNormal(random(), int64_t{kRows} * kExperts, 0, 1);
      const std::vector<float> bias = RandomNormal(random(), biases, -0.5F, 0.3F);
      const Rows rows = {device().Upload(logits), kExperts};
      device()->Apply(batch,
                      rowwise::Rescore{rows, rule, {biases > 0 ? device().Upload(bias) : nullptr}});
      const std::vector<float> found = device().Download(rows, kRows);
      for (size_t first = 0; first < found.size(); first += kExperts) {
        const std::vector<double> wanted =
            Weights(std::span(logits).subspan(first, kExperts), bias, rule);
        for (int i = 0; i < kExperts; ++i) {
          // A few float32 roundings of a score near 1.
          ASSERT_NEAR(std::exp(found[first + i]), wanted[i], 1e-5)
              << rule.groups << " groups, " << biases << " biases, expert " << i;
        }
      }
    }
  }
}

}  // namespace
}  // namespace yoke::testing
