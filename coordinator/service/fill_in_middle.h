// Fill-in-the-middle prompts, for the models that were trained on them.
#pragma once

#include <string>

#include "coordinator/service/prompt.h"

namespace yoke {

// The prompt for what belongs between the two texts, in prefix-suffix-middle order. Both stay plain
// text. Fails if the vocabulary has no tokens for that.
absl::StatusOr<Prompt> FillInMiddle(const TextModel& model, const std::string& prefix,
                                    const std::string& suffix);

}  // namespace yoke
