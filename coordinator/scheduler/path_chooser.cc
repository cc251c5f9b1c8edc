#include "coordinator/scheduler/path_chooser.h"

#include <algorithm>
#include <cmath>

#include "common/arithmetic.h"

namespace yoke {
namespace {

constexpr double kLearningRate = 0.5;
// What is left of an error at twice or half the length.
constexpr double kReach = 0.7;
// A path that has not been timed near a length gets the benefit of this much doubt.
constexpr double kOptimism = 0.08;
// An error fades by this with each prompt that takes another path, so one bad run is not final.
constexpr double kFading = 0.98;

int Magnitude(int tokens) { return static_cast<int>(std::lround(std::log2(tokens))); }

double Interpolate(const v1::PromptOption& option, double tokens) {
  const int below = std::min(static_cast<int>(std::log2(tokens)), option.seconds_size() - 2);
  return std::lerp(option.seconds(below), option.seconds(below + 1),
                   std::ldexp(tokens, -below) - 1);
}

// The table has no points between whole numbers of full chunks.
double Predict(const v1::PromptOption& option, int chunks, int chunk_rows) {
  const double full = option.chunk_rows();
  return Interpolate(option, chunks * full) * Interpolate(option, chunk_rows) /
         Interpolate(option, full);
}

}  // namespace

double PathChooser::Correction(v1::PromptPath path, int tokens) const {
  double trust = 0;
  double error = 0;
  for (const auto& [key, known] : errors_) {
    const double weight = std::pow(kReach, std::abs(key.second - Magnitude(tokens)));
    if (key.first != path || weight <= trust) continue;
    trust = weight;
    error = known;
  }
  return std::exp(std::lerp(-kOptimism, error, trust));
}

PathChooser::Choice PathChooser::Choose(int tokens) const {
  Choice best;
  double best_seconds = HUGE_VAL;
  for (const v1::PromptOption& option : options_) {
    const int chunks = DivideUp(tokens, option.chunk_rows());
    const int rows = DivideUp(tokens, chunks);
    const double predicted = Predict(option, chunks, rows);
    const double seconds = predicted * Correction(option.path(), tokens);
    if (seconds >= best_seconds) continue;
    best_seconds = seconds;
    best = {option.path(), option.chunk_rows(), rows, tokens, predicted};
  }
  return best;
}

void PathChooser::Learn(const Choice& choice, double seconds) {
  if (seconds <= 0) return;
  const std::pair key(choice.path, Magnitude(choice.tokens));
  for (auto& [other, error] : errors_) {
    if (other.second == key.second && other != key && error > 0) error *= kFading;
  }
  const double error = std::log(seconds / choice.predicted_seconds);
  double& known = errors_.try_emplace(key, error).first->second;
  known = std::lerp(known, error, kLearningRate);
}

}  // namespace yoke
