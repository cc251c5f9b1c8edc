// The work that is done once for all samples of a prompt.
#pragma once

#include <cstdint>
#include <memory>

#include "coordinator/service/frontend.h"
#include "coordinator/service/metrics.h"
#include "coordinator/service/prompt.h"

namespace yoke {

// A request that has been rendered, tokenized and checked, with its images decoded and its grammar
// compiled. Nothing in it points into the request.
struct PreparedPrompt {
  int model = 0;
  std::shared_ptr<const Frontend> frontend;
  std::shared_ptr<Metrics> metrics;
  int slots = 0;

  Prompt prompt;
  TokenRequest tokens;                                // For sample 0, but without its constraint.
  std::shared_ptr<const ReplyConstraint> constraint;  // May be null.
  // An estimate of what the engine's threads allocate for each sample that they hold.
  int64_t engine_bytes = 0;
};

}  // namespace yoke
