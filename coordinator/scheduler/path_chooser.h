// Picks a prompt's path and chunk from the plan's predictions, corrected by real prompts' times.
#pragma once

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

  Choice Choose(int tokens) const;
  void Learn(const Choice& choice, double seconds);

 private:
  double Correction(v1::PromptPath path, int tokens) const;

  std::vector<v1::PromptOption> options_;
  // The logarithm of measured over predicted time, by path and by the length's power of two.
  std::map<std::pair<v1::PromptPath, int>, double> errors_;
};

}  // namespace yoke
