#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "kernels/sampling_math.h"
#include "tests/kernels/reference/reference_ops.h"

namespace yoke::testing {
namespace {

// Scores reach about 64, where float32 has steps of 2^-17, and pass through a few roundings.
constexpr double kSlack = 0x1p-15;

std::vector<float> Penalised(std::span<const float> logits, const Sampling& s,
                             std::span<const int32_t> sequence) {
  std::map<int32_t, int> generated;
  for (int i = 0; i < std::ssize(sequence); ++i) generated[sequence[i]] += i >= s.prompt_length;
  std::vector<float> values(logits.begin(), logits.end());
  for (const auto& [token, count] : generated) {
    float& value = values[token];
    value = value > 0 ? value / s.repetition_penalty : value * s.repetition_penalty;
    if (count > 0) value -= s.presence_penalty + s.frequency_penalty * static_cast<float>(count);
  }
  for (const auto [token, bias] : std::span(s.biases, s.bias_count)) values[token] += bias;
  return values;
}

// How many of `scores`, best first, the filters keep when their edges move out by `slack`.
size_t KeptCount(const std::vector<double>& scores, const Sampling& s, double slack) {
  size_t kept = s.top_k > 0 ? std::min<size_t>(s.top_k, scores.size()) : scores.size();
  if (s.top_p < 1) {
    double total = 0;
    for (size_t i = 0; i < kept; ++i) total += std::exp(scores[i]);
    size_t count = 0;
    for (double mass = 0; count < kept && mass < (s.top_p + slack) * total; ++count) {
      mass += std::exp(scores[count]);
    }
    kept = std::max<size_t>(count, 1);
  }
  while (kept > 1 && scores[kept - 1] + slack < std::log(double{s.min_p})) --kept;
  return kept;
}

}  // namespace

std::vector<int> RankTokens(std::span<const float> logits) {
  std::vector<int> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  return order;
}

double LogSumExp(std::span<const float> logits) {
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  return largest + std::log(total);
}

std::vector<int> PossibleDraws(std::span<const float> logits, const Sampling& sampling,
                               std::span<const int32_t> sequence) {
  const std::vector<float> values = Penalised(logits, sampling, sequence);
  const std::vector<int> order = RankTokens(values);
  if (sampling.temperature == 0) return {order[0]};
  std::vector<double> scores;
  scores.reserve(order.size());
  for (const int token : order) {
    scores.push_back((double{values[token]} - values[order[0]]) / sampling.temperature);
  }
  const size_t surely_kept = KeptCount(scores, sampling, -kSlack);
  scores.resize(KeptCount(scores, sampling, kSlack));
  const int position = static_cast<int>(sequence.size()) - 1;
  double best = -HUGE_VAL;
  for (size_t i = 0; i < scores.size(); ++i) {
    scores[i] += GumbelNoise(sampling.seed, position, order[i]);
    if (i < surely_kept) best = std::max(best, scores[i]);
  }
  std::vector<int> draws;
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] >= best - kSlack) draws.push_back(order[i]);
  }
  return draws;
}

}  // namespace yoke::testing
