// An estimate for a choice that is measured only while it is taken.
#pragma once

namespace yoke {

// A mean of the last `memory` samples or so, and of a hope that counts as `hope_weight` of them.
// Many samples outweigh a run of bad luck. They fade with time, so a choice that has lost is tried
// again: soon if it lost narrowly, and seldom otherwise.
class HopefulMean {
 public:
  constexpr HopefulMean(double hope, double hope_weight, double memory)
      : hope_(hope), hope_weight_(hope_weight), memory_(memory) {}

  double value() const {
    return weight_ > 0 ? (sum_ + hope_ * hope_weight_) / (weight_ + hope_weight_) : hope_;
  }

  void Add(double sample) {
    if (weight_ > memory_) Fade(1 - memory_ / weight_);
    sum_ += sample;
    weight_ += 1;
  }

  // For a time. One that is off by a factor of two is odd, and false is returned. It is ignored, as
  // an interrupted step should be, unless the last was odd too: then the mean starts again from it.
  bool AddUnlessOdd(double sample) {
    const bool is_odd = sample > 2 * value() || sample < value() / 2;
    if (is_odd && was_odd_) Fade(1);
    if (!is_odd || was_odd_) Add(sample);
    was_odd_ = is_odd && !was_odd_;
    return !is_odd;
  }

  void Fade(double part) {
    sum_ *= 1 - part;
    weight_ *= 1 - part;
  }

 private:
  double hope_;
  double hope_weight_;
  double memory_;
  double sum_ = 0;
  double weight_ = 0;
  bool was_odd_ = false;
};

}  // namespace yoke
