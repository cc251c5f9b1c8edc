// Picks a prompt's path and chunk from the plan's predictions, corrected by real prompts' times.
#pragma once

#include <compare>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "proto/plan.pb.h"

namespace yoke {

class PathChooser {
 public:
  struct Choice {
    v1::PromptPath path = v1::PROMPT_PATH_UNSPECIFIED;
    int most_rows = 0;   // In a step, with those that decode.
    int chunk_rows = 0;  // Cuts the prompt evenly.
    int tokens = 0;
    double predicted_seconds = 0;  // Before the correction.
  };

  explicit PathChooser(std::vector<v1::PromptOption> options) : options_(std::move(options)) {}

  bool has_options() const { return !options_.empty(); }

  // Passes over chunks of more than `most_rows`, unless they take little longer than one of that
  // size, as they do while PCIe is the limit. Each step also has `decode_rows`.
  Choice Choose(int tokens, int most_rows = std::numeric_limits<int>::max(),
                int decode_rows = 0) const;
  void Learn(const Choice& choice, double seconds);

 private:
  // Sizes count by their powers of two.
  struct Kind {
    explicit Kind(const Choice& choice);
    auto operator<=>(const Kind&) const = default;

    v1::PromptPath path;
    int chunk, length;
  };

  double Correction(const Kind& kind) const;

  std::vector<v1::PromptOption> options_;
  std::map<Kind, double> errors_;  // The logarithm of measured over predicted time.
};

}  // namespace yoke
