// From the MODEL argument to a ready service. Each step shows its progress, and returns Cancelled
// soon after a stop signal.
#pragma once

#include <memory>
#include <string>

#include "common/status.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/planning.h"
#include "coordinator/engine/engine.h"
#include "coordinator/service/service.h"

namespace yoke {

// The name that clients see: a hub name as it is, or else the file's or the folder's own.
std::string ModelName(const std::string& model);

// Downloads the model if need be, and plans it without loading it.
absl::StatusOr<MachinePlan> PlanModel(const ModelOptions& options, const MachineOptions& machine);

struct LoadedModel {
  Claims claims;
  std::shared_ptr<Engine> engine;
};

// Plans and loads the model, and makes `service` ready. After a failure no worker is left.
absl::StatusOr<LoadedModel> LoadModel(const ModelOptions& options, Service& service);

}  // namespace yoke
