// All that a plan depends on.
#pragma once

#include <algorithm>

#include "common/model/model_spec.h"
#include "coordinator/plan/options.h"
#include "proto/rates.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

struct PlanInputs {
  const v1::Topology& topology;
  const ModelSpec& model;
  PlanOptions options;
  const v1::Rates& rates = v1::Rates::default_instance();

  int Parallel() const { return options.parallel.value_or(options.exact ? 1 : 16); }

  int WantedContext() const { return options.context.value_or(model.trained_context); }

  // Devices that hold this context fit as well as any others, and then their speed decides.
  int AmpleContext() const {
    return options.context.value_or(std::min(model.trained_context, 8192));
  }

  // What decides a result is chosen from these, as long as the model fits without a cold node.
  PlanInputs WithoutColdNode() const {
    PlanInputs inputs = *this;
    inputs.options.cold_node.reset();
    inputs.options.auto_cold_node = false;
    return inputs;
  }
};

}  // namespace yoke
