#include "coordinator/cli/loading.h"

#include <chrono>
#include <filesystem>
#include <functional>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/architectures/model_spec.h"
#include "common/architectures/settings.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/hub/hub.h"
#include "coordinator/plan/describe.h"
#include "coordinator/text/text_model.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using ProgressReport = std::function<void(const v1::Progress&)>;

constexpr std::chrono::milliseconds kLoadCheckInterval(10);

v1::Progress MakeProgress(const std::string& activity, int64_t done_bytes, int64_t total_bytes) {
  v1::Progress progress;
  progress.set_activity(ToValidUtf8(activity));
  progress.set_done_bytes(done_bytes);
  progress.set_total_bytes(total_bytes);
  return progress;
}

absl::StatusOr<std::string> Fetch(const std::string& model, const ProgressReport& report) {
  HubOptions hub = HubOptions::FromEnvironment();
  hub.on_progress = [&](const DownloadProgress& download) {
    report(MakeProgress("downloading " + download.file, download.done_bytes, download.total_bytes));
  };
  hub.on_notice = Log;
  hub.check_config = CheckConfig;
  hub.cancelled = WasStopped;
  absl::StatusOr<std::string> path = ResolveModel(model, hub);
  ClearProgress();
  return path;
}

absl::Status AwaitRanks(const Engine& engine, const ProgressReport& report) {
  while (true) {
    RETURN_IF_ERROR(CheckForStop(kLoadCheckInterval));
    const EngineStatus status = engine.status();
    if (status.state != EngineState::kLoading) return status.failure;
    const auto [loaded_bytes, total_bytes] = LoadedAndTotalBytes(status.ranks);
    report(MakeProgress("loading weights", loaded_bytes, total_bytes));
  }
}

void WarnOfUntrainedContext(const ModelSpec& model, const v1::Plan& plan) {
  if (plan.context() <= model.trained_context) return;
  Warn(absl::StrFormat(
      "--context is %d, but the model was trained on %d tokens, so expect poor answers beyond that",
      plan.context(), model.trained_context));
}

absl::StatusOr<MachinePlan> PlanFile(const std::string& path, const PlanOptions& options) {
  ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(path));
  ASSIGN_OR_RETURN(MachinePlan planned, PlanToLaunch(model, options));
  RETURN_IF_ERROR(CheckForStop());
  WarnOfUntrainedContext(model, planned.plan);
  return planned;
}

}  // namespace

std::string ModelName(const std::string& model) {
  std::error_code error;
  if (!std::filesystem::exists(model, error)) return model;
  std::filesystem::path path = std::filesystem::absolute(model, error).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  return path.extension() == ".gguf" ? path.stem() : path.filename();
}

absl::StatusOr<MachinePlan> PlanModel(const ModelOptions& options, const MachineOptions& machine) {
  ASSIGN_OR_RETURN(const std::string path, Fetch(options.model, ShowProgress));
  ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(path));
  ASSIGN_OR_RETURN(MachinePlan planned, PlanToShow(model, options.plan, machine));
  WarnOfUntrainedContext(model, planned.plan);
  return planned;
}

absl::StatusOr<LoadedModel> LoadModel(const ModelOptions& options, Service& service) {
  service.SetProgress(MakeProgress("reading the model", 0, 0));
  std::optional<std::string> chat_template;
  if (options.chat_template) {
    ASSIGN_OR_RETURN(chat_template, ReadTemplateFile(*options.chat_template));
  }
  const ProgressReport report = [&](const v1::Progress& progress) {
    service.SetProgress(progress);
    ShowProgress(progress);
  };
  ASSIGN_OR_RETURN(const std::string path, Fetch(options.model, report));
  ASSIGN_OR_RETURN(MachinePlan planned, PlanFile(path, options.plan));
  Log(SummarisePlan(planned.plan, planned.topology));
  std::shared_ptr<Engine> engine = Engine::Start({.model_path = path,
                                                  .plan = planned.plan,
                                                  .workers = {.p2p_off = planned.needs_p2p_off},
                                                  .on_warning = Warn});
  // While the ranks start.
  ASSIGN_OR_RETURN(TextModel text, LoadTextModel(path, chat_template));
  for (const std::string& warning : text.sampling.warnings) Warn(warning);
  RETURN_IF_ERROR(AwaitRanks(*engine, report));
  ClearProgress();
  service.SetReady(std::move(text), std::move(planned.plan), engine);
  return LoadedModel{std::move(planned.claims), std::move(engine)};
}

}  // namespace yoke
