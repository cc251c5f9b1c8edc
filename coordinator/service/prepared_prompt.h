// The work that is done once for all samples of a prompt.
#pragma once

#include <cstdint>
#include <memory>

#include "coordinator/engine/engine.h"
#include "coordinator/service/constraint.h"
#include "coordinator/service/metrics.h"
#include "coordinator/service/prompt.h"

namespace yoke {

// A request that has been rendered, tokenized and checked, with its images decoded and its grammar
// compiled. Nothing in it points into the request.
struct PreparedPrompt {
  std::shared_ptr<Engine> engine;
  std::shared_ptr<Metrics> metrics;
  Tokenizer tokenizer;
  int context = 0;
  int slots = 0;

  Prompt prompt;
  TokenRequest tokens;                                // For sample 0, but without its constraint.
  std::shared_ptr<const ReplyConstraint> constraint;  // May be null.
  // An estimate of what the engine's threads allocate for each sample that they hold.
  int64_t engine_bytes = 0;
};

}  // namespace yoke
