// Turns the speculator's proposals into steps.
#pragma once

#include "coordinator/scheduler/step_builder.h"
#include "coordinator/scheduler/step_pipeline.h"
#include "coordinator/speculation/speculator.h"

namespace yoke {

// The step that the scheduler is putting together.
struct NextStepParts {
  const StepPipeline& pipeline;
  StepBuilder& builder;
  SentStep& sent;
};

// Adds drafting or verify batches for `decoders`, which are all the running requests, or none if
// those may not speculate. Returns whether that rules out other rows now, even if it has added
// nothing.
bool Speculate(Speculator& speculator, const RequestList& decoders, int stages, NextStepParts step);

}  // namespace yoke
