// From the MODEL argument to a ready service. Each step shows its progress, and returns Cancelled
// soon after a stop signal.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/files/file_watch.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/model_source.h"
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

// Plans the model without loading it. Of a hub name it fetches only headers, so the result's
// weights may be zeros.
absl::StatusOr<PlannedModel> PlanModel(const ModelOptions& options, const MachineOptions& machine);

using ProgressReport = std::function<void(const v1::Progress&)>;

// FetchAndOpen, with the hub that the environment names.
absl::StatusOr<OpenedModel> DownloadModel(const ModelOptions& options,
                                          const ProgressReport& report);

// What to watch while there is no plan that would tell which files the ranks go on reading.
std::vector<WatchedFile> AllFilesOf(const ModelSpec& model);

struct LoadedModel {
  Claims claims;
  RamReservation ram;
  std::shared_ptr<Engine> engine;
};

// Loads one of a service's models, as often as it is asked to. For one thread at a time.
class ModelLoader {
 public:
  // `service` must outlive this, and has the model as its number `index`.
  ModelLoader(ModelOptions options, Service& service, int index = 0)
      : options_(std::move(options)), service_(service), index_(index) {}

  // Plans the model for the machine as it is now, and describes it to the service, without a load.
  absl::Status Describe(const ProgressReport& on_progress);

  // Plans and loads the model, and makes the service ready. After a failure no worker is left.
  // `on_progress` may be null.
  absl::StatusOr<LoadedModel> Load(const ProgressReport& on_progress = nullptr);

 private:
  absl::StatusOr<OpenedModel> Open();
  absl::Status UpdateFrontend(const OpenedModel& opened, const v1::Plan& plan);
  void Publish(const v1::Progress& progress) const;
  ProgressReport PublishAndShow() const;

  ModelOptions options_;
  Service& service_;
  int index_;
  ProgressReport on_progress_;  // Of the present call.
  std::optional<std::string> chat_template_;
  std::shared_ptr<const Frontend> frontend_;
  std::optional<FileWatch> frontend_files_;
  std::string frontend_encoder_;  // The path of the one that `frontend_` was made for, if any.
};

// For a command with one model, which it loads once.
inline absl::StatusOr<LoadedModel> LoadModel(const ModelOptions& options, Service& service) {
  return ModelLoader(options, service).Load();
}

}  // namespace yoke
