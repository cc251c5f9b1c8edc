// From the MODEL argument to a ready service. Each step shows its progress, and returns Cancelled
// soon after a stop signal.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/base/status.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/planning.h"
#include "coordinator/engine/engine.h"
#include "coordinator/service/service.h"

namespace yoke {

// The name that clients see: a hub name as it is, or else the file's or the folder's own.
std::string ModelName(const std::string& model);

struct PlannedModel {
  ModelSpec model;
  MachinePlan machine;
};

// Downloads the model if need be, and plans it without loading it.
absl::StatusOr<PlannedModel> PlanModel(const ModelOptions& options, const MachineOptions& machine);

using ProgressReport = std::function<void(const v1::Progress&)>;

struct LoadedModel {
  Claims claims;
  RamReservation ram;
  std::shared_ptr<Engine> engine;
};

// Plans and loads the model, and makes `service` ready. After a failure no worker is left.
// `on_progress` may be null.
absl::StatusOr<LoadedModel> LoadModel(const ModelOptions& options, Service& service,
                                      const ProgressReport& on_progress = nullptr);

}  // namespace yoke
