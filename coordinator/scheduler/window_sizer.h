// Decides how much of a draft is worth verifying, from the times of real steps.
#pragma once

#include <array>
#include <span>

namespace yoke {

// A window is a sequence's last token and a draft, run in one step.
inline constexpr int kMostWindowRows = 8;

// All steps here are those of a sequence that decodes alone.
class WindowSizer {
 public:
  explicit WindowSizer(bool takes_whole_drafts);

  // How many tokens of a draft with these chances give the most tokens a second. That is none while
  // a plain step must be timed.
  int Choose(std::span<const double> chances) const;

  // With one row, the step was a plain one.
  void Learn(int rows, double seconds);

  double plain_seconds() const { return plain_seconds_; }

 private:
  const bool takes_whole_drafts_;
  int plain_steps_due_ = 4;
  int windows_in_a_row_ = 0;
  double plain_seconds_ = 0;
  // In plain steps, by rows, since all steps slow down together as the context grows.
  std::array<double, kMostWindowRows + 1> costs_ = {};
};

}  // namespace yoke
