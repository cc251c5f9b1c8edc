// An optimistic moving average, for a choice that is measured only while it is taken.
#pragma once

#include <algorithm>

namespace yoke {

// A mean of the last `memory` samples or so, and of an optimistic prior that counts as
// `prior_weight` of them. Many samples outweigh a run of bad luck. They fade with time, so a choice
// that has lost is tried again: soon if it lost narrowly, and seldom otherwise.
class OptimisticAverage {
 public:
  constexpr OptimisticAverage(double prior, double prior_weight, double memory)
      : prior_(prior), prior_weight_(prior_weight), memory_(memory) {}

  double value() const {
    return weight_ > 0 ? (sum_ + prior_ * prior_weight_) / (weight_ + prior_weight_) : prior_;
  }

  void Add(double sample) {
    if (weight_ > memory_) Fade(1 - memory_ / weight_);
    sum_ += sample;
    weight_ += 1;
  }

  // For a time. One that is off by a factor of two is ignored, as an interrupted step should be,
  // and false is returned. But after three in a row the mean starts again, from the least of them.
  bool AddUnlessOdd(double sample) {
    const double usual = weight_ > 0 ? sum_ / weight_ : prior_;
    if (sample > 2 * usual || sample < usual / 2) {
      least_odd_ = odd_in_a_row_ > 0 ? std::min(least_odd_, sample) : sample;
      if (++odd_in_a_row_ < 3) return false;
      Fade(1);
      sample = least_odd_;
    }
    odd_in_a_row_ = 0;
    Add(sample);
    return true;
  }

  void Fade(double part) {
    sum_ *= 1 - part;
    weight_ *= 1 - part;
  }

 private:
  double prior_;
  double prior_weight_;
  double memory_;
  double sum_ = 0;
  double weight_ = 0;
  int odd_in_a_row_ = 0;
  double least_odd_ = 0;
};

}  // namespace yoke
