#include "coordinator/cli/loading.h"

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/model/model_spec.h"
#include "coordinator/chat/text_model.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/hosts.h"
#include "coordinator/cli/quant_speeds.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/engine/open_disk_cache.h"
#include "coordinator/engine/popularity.h"
#include "coordinator/hub/headers.h"
#include "coordinator/hub/hub.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/planner.h"
#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/text/utf8.h"
#include "coordinator/topology/discover.h"

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kLoadCheckInterval(10);

v1::Progress MakeProgress(const std::string& activity, int64_t done_bytes, int64_t total_bytes) {
  v1::Progress progress;
  progress.set_activity(ToValidUtf8(activity));
  progress.set_done_bytes(done_bytes);
  progress.set_total_bytes(total_bytes);
  return progress;
}

absl::Status AwaitRanks(const Engine& engine, RamReservation& ram, const ProgressReport& report) {
  while (true) {
    RETURN_IF_ERROR(CheckForStop(kLoadCheckInterval));
    const EngineStatus status = engine.status();
    if (status.state != EngineState::kLoading) return status.failure;
    ram.Refresh(status.ranks);
    const auto [loaded_bytes, total_bytes] = LoadedAndTotalBytes(status.ranks);
    const std::string absence = DescribeAbsentHosts(status.ranks);
    report(MakeProgress(absence.empty() ? "loading weights" : absence, loaded_bytes, total_bytes));
  }
}

void WarnOfUntrainedContext(const ModelSpec& model, const v1::Plan& plan) {
  if (plan.context() <= model.trained_context) return;
  Warn(absl::StrFormat(
      "--context is %d, but the model was trained on %d tokens, so expect poor answers beyond that",
      plan.context(), model.trained_context));
}

void WarnOfSurplusTokens(const ModelSpec& model, const Tokenizer& tokenizer) {
  if (tokenizer.size() <= model.vocabulary) return;
  Warn(absl::StrFormat(
      "the tokenizer has %d tokens, but the embedding has %d rows, so a prompt with one of the "
      "others will be refused",
      tokenizer.size(), model.vocabulary));
}

void LogRamShare(const v1::Plan& plan) {
  int64_t bytes = 0;
  for (const v1::RankPlan& rank : plan.ranks()) bytes += rank.ram_share_bytes();
  Log(absl::StrFormat("this instance's share of RAM is %d MiB", bytes / kMib));
}

void LogRequest(const RequestSummary& request) {
  const TierUse& use = request.tiers;
  Log(absl::StrFormat("request %d: %d prompt tokens%s, %d generated; %s", request.id,
                      request.prompt_tokens, DescribePath(use.path, use.chunk_rows),
                      request.generated_tokens, DescribeTraffic(use.traffic)));
}

// A step can be slow in earnest if the CPU computes all of it, or if it reads from a disk.
std::chrono::milliseconds UsualStepLimit(const v1::Plan& plan) {
  const bool may_be_slow = std::ranges::any_of(plan.ranks(), [](const v1::RankPlan& rank) {
    return rank.gpu() < 0 || rank.tiers().file_bytes() > 0;
  });
  return std::chrono::minutes(may_be_slow ? 15 : 2);
}

WorkerOptions WorkersFor(const MachinePlan& planned, const RecoveryOptions& recovery) {
  WorkerOptions workers{.serving_silence_limit = FromSeconds(recovery.worker_timeout_seconds),
                        .step_limit = recovery.step_timeout_seconds
                                          ? FromSeconds(*recovery.step_timeout_seconds)
                                          : UsualStepLimit(planned.plan),
                        .workarounds = planned.workarounds,
                        .hosts = planned.hosts.remote,
                        .network = planned.hosts.network};
  workers.silence_limit = std::max(workers.silence_limit, workers.serving_silence_limit);
  workers.stall_limit = std::max(workers.stall_limit, workers.step_limit);
  return workers;
}

// Ranks copy their weights as they load, but for offloaded experts and the n-gram table.
std::vector<WatchedFile> FilesToWatch(const ModelSpec& model, const v1::Plan& plan) {
  std::vector<WatchedFile> watched;
  const auto add = [&](const ModelFiles& files, bool is_read_later) {
    for (const MappedFile& file : files.mappings) watched.push_back({file.path(), is_read_later});
    for (const std::filesystem::path& path : files.settings_paths) watched.push_back({path});
  };
  const bool offloads = std::ranges::any_of(plan.ranks(), &v1::RankPlan::has_tiers);
  const bool has_ngrams =
      std::ranges::any_of(model.layers, [](const Layer& layer) { return layer.ngrams != nullptr; });
  add(*model.files, offloads || has_ngrams);
  if (!plan.draft_head().empty()) add(*model.draft_head->files, offloads);
  if (model.vision) add(*model.vision->files, false);
  return watched;
}

EngineOptions OptionsFor(const std::string& path, const ModelSpec& model,
                         const MachinePlan& planned, const ModelOptions& given) {
  EngineOptions options{.model_path = path,
                        .plan = planned.plan,
                        .model_files = FilesToWatch(model, planned.plan),
                        .workers = WorkersFor(planned, given.recovery),
                        .on_warning = Warn,
                        .max_restarts = given.recovery.max_restarts,
                        .on_recovery = Log,
                        .max_queue = given.max_queue};
  options.workers.skips_direct_path = given.plan.exchange == "nccl";
  if (model.vision) options.workers.mmproj_path = model.vision->files->path;
  if (std::ranges::none_of(planned.plan.ranks(), &v1::RankPlan::has_tiers)) return options;
  const auto popularity = std::make_shared<Popularity>(
      PopularityPath(model), static_cast<int>(model.layers.size()), model.experts, Warn);
  options.workers.earlier_expert_uses = std::bind_front(&Popularity::StartCounting, popularity);
  options.workers.on_expert_uses = std::bind_front(&Popularity::Update, popularity);
  if (given.logs_requests) options.on_request_end = LogRequest;
  return options;
}

absl::StatusOr<std::shared_ptr<DiskCache>> DiskFor(const ModelSpec& model, const v1::Plan& plan,
                                                   const ModelOptions& given,
                                                   const ProgressReport& report) {
  if (!given.conversation_dir) return nullptr;
  const auto on_hashing = [&](int64_t done_bytes, int64_t total_bytes) {
    report(MakeProgress("hashing the weights", done_bytes, total_bytes));
    return CheckForStop();
  };
  return OpenDiskCache(
      {*given.conversation_dir, given.conversation_disk_mib * kMib, Warn, on_hashing}, model, plan);
}

ImageInput ImageInputOf(const ModelSpec& model, const v1::Plan& plan) {
  if (!model.vision) return {};
  const VisionSpec& vision = *model.vision;
  return {std::make_shared<ImageStore>(vision.shape.token_side(), plan.image_tokens()),
          vision.opening, vision.placeholder, vision.closing};
}

absl::Status CheckHeaders(const std::string& path) {
  RETURN_IF_ERROR(OpenModel(path).status());
  return LoadTextModel(path).status();
}

HubOptions HubFor(const ModelOptions& options, const MachineOptions& machine,
                  const ProgressReport& report) {
  HubOptions hub = HubOptions::FromEnvironment();
  hub.on_progress = [report](const DownloadProgress& download) {
    report(MakeProgress("downloading " + download.file, download.done_bytes, download.total_bytes));
  };
  hub.on_notice = Log;
  hub.check_config = CheckConfig;
  hub.check_headers = CheckHeaders;
  hub.describe =
      std::bind_front(&QuantSpeeds::Describe, std::make_shared<QuantSpeeds>(options.plan, machine));
  hub.cancelled = WasStopped;
  return hub;
}

}  // namespace

std::string ModelName(const std::string& model) {
  std::error_code error;
  if (!std::filesystem::exists(model, error)) return model;
  std::filesystem::path path = std::filesystem::absolute(model, error).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  return path.extension() == ".gguf" ? path.stem() : path.filename();
}

absl::StatusOr<OpenedModel> DownloadModel(const ModelOptions& options,
                                          const ProgressReport& report) {
  return FetchAndOpen(options, HubFor(options, {}, report));
}

std::vector<WatchedFile> AllFilesOf(const ModelSpec& model) {
  std::vector<WatchedFile> watched;
  for (const auto& files : {model.files, model.draft_head ? model.draft_head->files : nullptr,
                            model.vision ? model.vision->files : nullptr}) {
    if (files == nullptr) continue;
    for (const MappedFile& file : files->mappings) watched.push_back({file.path(), true});
    for (const std::filesystem::path& path : files->settings_paths) watched.push_back({path});
  }
  return watched;
}

absl::StatusOr<PlannedModel> PlanModel(const ModelOptions& options, const MachineOptions& machine) {
  hub::HeaderFolder headers;
  HubOptions hub = HubFor(options, machine, ShowProgress);
  hub.headers_only = &headers;
  const absl::StatusOr<OpenedModel> opened = FetchAndOpen(options, std::move(hub));
  RETURN_IF_ERROR(headers.Tidy(opened.status()));
  const ModelSpec& model = opened->spec;
  ASSIGN_OR_RETURN(MachinePlan planned, PlanToShow(model, options.plan, machine));
  WarnOfUntrainedContext(model, planned.plan);
  return PlannedModel{model, std::move(planned)};
}

absl::Status ModelLoader::Describe(const ProgressReport& on_progress) {
  on_progress_ = on_progress;
  ASSIGN_OR_RETURN(const OpenedModel opened, Open());
  ASSIGN_OR_RETURN(const v1::Topology topology, DiscoverTopology());
  ASSIGN_OR_RETURN(const v1::Plan plan, MakePlan(topology, opened.spec, options_.plan));
  RETURN_IF_ERROR(UpdateFrontend(opened, plan));
  service_.Describe(index_, frontend_, plan);
  return CheckForStop();
}

absl::StatusOr<LoadedModel> ModelLoader::Load(const ProgressReport& on_progress) {
  on_progress_ = on_progress;
  const ModelOptions as_given = options_;
  ASSIGN_OR_RETURN(const OpenedModel opened, Open());
  const auto& [path, model] = opened;
  // The wait for hosts, the link test and the hashing may be long, and all rely on these contents.
  FileWatch opened_files(AllFilesOf(model));
  JoinedHosts hosts;
  if (options_.cluster) {
    ASSIGN_OR_RETURN(hosts, AwaitHosts(as_given, model, PublishAndShow()));
  }
  Publish(MakeProgress("testing the machine", 0, 0));
  ASSIGN_OR_RETURN(MachinePlan planned,
                   PlanToLaunch(model, options_.plan, options_.instance.has_value(), hosts));
  RETURN_IF_ERROR(CheckForStop());
  WarnOfUntrainedContext(model, planned.plan);
  Log(SummarisePlan(planned.plan, planned.topology));
  if (options_.instance) LogRamShare(planned.plan);
  EngineOptions engine_options = OptionsFor(path, model, planned, options_);
  ASSIGN_OR_RETURN(engine_options.disk, DiskFor(model, planned.plan, options_, PublishAndShow()));
  std::shared_ptr<Engine> engine = Engine::Start(std::move(engine_options));
  RETURN_IF_ERROR(opened_files.CheckPaths());  // The engine watches them from its start on.
  RETURN_IF_ERROR(UpdateFrontend(opened, planned.plan));  // While the ranks start.
  RETURN_IF_ERROR(AwaitRanks(*engine, planned.ram, PublishAndShow()));
  ClearProgress();
  service_.SetReady(index_, frontend_, std::move(planned.plan), engine,
                    std::move(planned.topology));
  return LoadedModel{std::move(planned.claims), std::move(planned.ram), std::move(engine)};
}

absl::StatusOr<OpenedModel> ModelLoader::Open() {
  Publish(MakeProgress("reading the model", 0, 0));
  if (options_.chat_template && !chat_template_) {
    ASSIGN_OR_RETURN(chat_template_, ReadTemplateFile(*options_.chat_template));
  }
  ASSIGN_OR_RETURN(OpenedModel opened, DownloadModel(options_, PublishAndShow()));
  // A later load must not ask the hub, which may be out of reach, or have a new revision.
  const ModelSpec& model = opened.spec;
  options_.model = opened.path;
  if (model.vision && options_.mmproj != "auto") options_.mmproj = model.vision->files->path;
  if (model.draft_head && options_.mtp != "auto") options_.mtp = model.draft_head->files->path;
  return opened;
}

absl::Status ModelLoader::UpdateFrontend(const OpenedModel& opened, const v1::Plan& plan) {
  const bool has_same_files = frontend_files_ && frontend_files_->CheckPaths().ok();
  const std::string encoder = opened.spec.vision ? opened.spec.vision->files->path.string() : "";
  if (has_same_files && encoder == frontend_encoder_) return absl::OkStatus();
  FileWatch files(FilesToWatch(opened.spec, plan));
  // --chat-template is written for the first model. A further one takes it only for want of its
  // own.
  const bool is_first = index_ == 0;
  absl::StatusOr<TextModel> text =
      LoadTextModel(opened.path, is_first ? chat_template_ : std::nullopt);
  if (!is_first && chat_template_ && text.ok() && !text->chat_template.ok()) {
    text = LoadTextModel(opened.path, chat_template_);
  }
  RETURN_IF_ERROR(text.status());
  for (const std::string& warning : text->sampling.warnings) Warn(warning);
  WarnOfSurplusTokens(opened.spec, text->tokenizer);
  frontend_ =
      std::make_shared<Frontend>(*std::move(text), ImageInputOf(opened.spec, plan),
                                 has_same_files && frontend_encoder_.empty() ? frontend_ : nullptr);
  frontend_encoder_ = encoder;
  frontend_files_ = std::move(files);
  return absl::OkStatus();
}

void ModelLoader::Publish(const v1::Progress& progress) const {
  service_.SetProgress(progress);
  if (on_progress_) on_progress_(progress);
}

ProgressReport ModelLoader::PublishAndShow() const {
  return [this](const v1::Progress& progress) {
    Publish(progress);
    ShowProgress(progress);
  };
}

}  // namespace yoke
