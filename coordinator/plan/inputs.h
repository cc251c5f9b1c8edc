// All that a plan depends on.
#pragma once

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

  // A cold node must not change a result, so devices and shards are chosen without it if they can.
  PlanInputs WithoutColdNode() const {
    PlanInputs inputs = *this;
    inputs.options.cold_node.reset();
    inputs.options.auto_cold_node = false;
    return inputs;
  }
};

}  // namespace yoke
