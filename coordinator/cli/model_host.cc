#include "coordinator/cli/model_host.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/stop_signals.h"

namespace yoke {

ModelHost::ModelHost(const std::vector<ModelOptions>& models,
                     std::optional<std::chrono::milliseconds> idle_limit, Service& service)
    : idle_limit_(idle_limit), service_(service) {
  for (int index = 0; const ModelOptions& options : models) {
    loaders_.emplace_back(options, service, index++);
  }
}

ModelHost::~ModelHost() {
  service_.SetStopping();
  if (change_.valid()) change_.wait();
  Unload();
}

absl::Status ModelHost::Start(const ProgressReport& on_progress) {
  for (size_t model = 1; model < loaders_.size(); ++model) {
    if (const absl::Status status = loaders_[model].Describe(on_progress); !status.ok()) {
      return {status.code(),
              absl::StrCat("--add-model ", service_.names()[model], ": ", status.message())};
    }
  }
  ASSIGN_OR_RETURN(loaded_, loaders_.front().Load(on_progress));
  return absl::OkStatus();
}

absl::Status ModelHost::Poll() {
  if (change_.valid()) {
    if (change_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      return absl::OkStatus();
    }
    change_.get();
  }
  if (loaded_) {
    engine_status_ = loaded_->engine->status();
    RETURN_IF_ERROR(engine_status_->failure);
    loaded_->ram.Refresh(engine_status_->ranks);
  }
  if (const auto change = service_.TakeChange(idle_limit_)) {
    engine_status_.reset();
    change_ = std::async(std::launch::async, &ModelHost::Change, this, *change);
  }
  return absl::OkStatus();
}

void ModelHost::Change(ModelLeases::Change change) {
  if (loaded_) {
    Log(absl::StrCat("unloading ", service_.Status().model(),
                     change.next ? "" : ", which is idle"));
  }
  // The next plan reads what memory is free, so the workers and the claims must be gone first.
  Unload();
  if (change.next) Load(*change.next);
}

void ModelHost::Unload() {
  if (!loaded_) return;
  loaded_->engine->Stop();
  loaded_.reset();
  service_.SetUnloaded();
}

void ModelHost::Load(int model) {
  const auto start = std::chrono::steady_clock::now();
  const std::string& name = service_.names()[model];
  service_.SetSwapping(model);
  absl::StatusOr<LoadedModel> loaded = loaders_[model].Load();
  if (loaded.ok()) {
    loaded_ = *std::move(loaded);
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    Log(absl::StrFormat("loaded %s in %.1f s", name, time.count()));
  } else if (!WasStopped()) {  // After a stop signal, the waiting requests are told of that.
    Log(absl::StrCat("cannot load ", name, ": ", loaded.status().message()));
    service_.SetLoadFailed(model, loaded.status());
  }
}

}  // namespace yoke
