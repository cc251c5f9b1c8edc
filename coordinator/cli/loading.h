// From the MODEL argument to a ready service. Each step shows its progress, and returns Cancelled
// soon after a stop signal.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/status.h"
#include "coordinator/cli/commands.h"
#include "coordinator/engine/engine.h"
#include "coordinator/service/service.h"

namespace yoke {

// The name that clients see: a hub name as it is, or else the file's or the folder's own.
std::string ModelName(const std::string& model);

struct PlannedModel {
  std::string path;
  v1::Plan plan;
  std::string description;  // Of the plan.
};

// Downloads the model if need be, and plans it for this machine.
absl::StatusOr<PlannedModel> PlanModel(const ModelOptions& options,
                                       const std::function<void(const v1::Progress&)>& report);

// Plans and loads the model, and makes `service` ready. After a failure no worker is left.
absl::StatusOr<std::shared_ptr<Engine>> LoadModel(const ModelOptions& options, Service& service);

}  // namespace yoke
