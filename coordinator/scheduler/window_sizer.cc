#include "coordinator/scheduler/window_sizer.h"

#include <algorithm>
#include <bit>

namespace yoke {
namespace {

constexpr double kFirstCostOfRow = 0.25;
constexpr double kLeastGain = 1.05;
constexpr double kShortestStepSeconds = 1e-6;
constexpr int kMostWindowsInARow = 32;
// Costs fade, so that a size which has lost is tried again. That takes under 3% of the time, even
// if each row of a window costs three plain steps.
constexpr double kFading = 1.0 / 4096;

// A step that was interrupted moves the mean but little, and a mean that is far too high drops.
void MoveMean(double& mean, double sample) {
  mean = mean > 0 ? std::min(mean, 2 * sample) : sample;
  mean += (std::min(sample, 2 * mean) - mean) / 4;
}

}  // namespace

WindowSizer::WindowSizer(bool takes_whole_drafts) : takes_whole_drafts_(takes_whole_drafts) {
  for (int rows = 1; rows <= kMostWindowRows; ++rows) {
    costs_[rows] = 1 + kFirstCostOfRow * (rows - 1);
  }
}

WindowSizer::Choice WindowSizer::Choose(std::span<const double> chances, double token_cost) const {
  const auto most = static_cast<int>(chances.size());
  if (plain_steps_due_ > 0) return {};
  if (takes_whole_drafts_) return {most};
  Choice best;
  double expected_tokens = 1;
  double all_right = 1;
  for (int count = 1; count <= most; ++count) {
    all_right *= chances[count - 1];
    expected_tokens += all_right;
    // Fewer sizes are sooner learnt.
    if (count < most && !std::has_single_bit(static_cast<unsigned>(count + 1))) continue;
    const double gain = expected_tokens / (costs_[count + 1] + count * token_cost);
    if (gain > std::max(best.gain, kLeastGain)) best = {count, gain};
  }
  return best;
}

void WindowSizer::Learn(int rows, double seconds) {
  seconds = std::max(seconds, kShortestStepSeconds);
  for (double& cost : costs_) cost += (1 - cost) * kFading;
  drafting_cost_ -= drafting_cost_ * kFading;
  if (rows > 1) {
    MoveMean(costs_[rows], std::max(seconds / plain_seconds_, 1.0));
    if (++windows_in_a_row_ == kMostWindowsInARow) plain_steps_due_ = 1;
  } else {
    MoveMean(plain_seconds_, seconds);
    windows_in_a_row_ = 0;
    plain_steps_due_ = std::max(plain_steps_due_ - 1, 0);
  }
}

void WindowSizer::LearnDrafting(int tokens, double seconds) {
  MoveMean(drafting_cost_, std::max(seconds, kShortestStepSeconds) / plain_seconds_ / tokens);
}

}  // namespace yoke
