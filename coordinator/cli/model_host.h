// Loads and unloads a server's models, as their requests and --idle-unload ask.
#pragma once

#include <chrono>
#include <future>
#include <optional>
#include <vector>

#include "coordinator/cli/loading.h"

namespace yoke {

// For one thread. Changes run on another, so that this one stays free to feed the watchdog.
class ModelHost {
 public:
  // `models` are in the order of the service's names. `service` must outlive this.
  ModelHost(const std::vector<ModelOptions>& models,
            std::optional<std::chrono::milliseconds> idle_limit, Service& service);
  // Stops the service and the engine, which ends the open requests. A load that is under way is
  // waited for, and gives up soon after a stop signal.
  ~ModelHost();

  // Plans the further models, so that one that is missing or too large stops the start, and then
  // loads the first.
  absl::Status Start(const ProgressReport& on_progress);

  // Begins the next change, if one is due. Call it often. It fails only if the loaded model's
  // engine has failed for good: a load that fails costs only the requests that waited for it.
  absl::Status Poll();

  // These two tell what Poll has found.
  bool is_changing() const { return change_.valid(); }
  // Not set during a change, or while no model is loaded.
  const std::optional<EngineStatus>& engine_status() const { return engine_status_; }

 private:
  void Change(ModelLeases::Change change);
  void Unload();
  void Load(int model);

  const std::optional<std::chrono::milliseconds> idle_limit_;
  Service& service_;
  // A change's thread has these two to itself.
  std::vector<ModelLoader> loaders_;
  std::optional<LoadedModel> loaded_;

  std::optional<EngineStatus> engine_status_;
  std::future<void> change_;
};

}  // namespace yoke
