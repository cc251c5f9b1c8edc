#include "coordinator/service/service.h"

#include <algorithm>
#include <fstream>
#include <utility>

#include "common/base/arithmetic.h"
#include "coordinator/memory/memory_guard.h"
#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/scheduler/validation.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/service/prompt.h"
#include "coordinator/service/version.h"
#include "coordinator/supervisor/pool_pages.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr char kStopping[] = "the server is stopping";

int VocabularyOf(const v1::Plan& plan) {
  int tokens = 0;
  for (const v1::RankPlan& rank : plan.ranks()) tokens = std::max(tokens, rank.vocabulary().end());
  return tokens;
}

int64_t EngineBytes(const TokenRequest& request) {
  // The journal, the scheduler and a step each copy the tokens, into vectors that then grow.
  size_t token_bytes = 8 * sizeof(int32_t);
  if (request.score_prompt) {
    token_bytes += 2 * sizeof(ScoredToken) + 2 * sizeof(TokenLogprob) * request.top_logprobs;
  }
  // The steps in flight carry the pixels of the images that they touch, also in serialized form.
  constexpr int64_t kMostPixelBytesInFlight = 32 * kMib;
  int64_t pixel_bytes = 0;
  for (const PlacedImage& placed : request.images) pixel_bytes += std::ssize(placed.image->pixels);
  return static_cast<int64_t>(token_bytes * request.prompt.size()) +
         3 * std::min(pixel_bytes, kMostPixelBytesInFlight);
}

void DescribeRecovery(const EngineStatus& engine, v1::StatusResponse& status) {
  status.set_state(v1::STATE_RECOVERING);
  status.set_error(ToValidUtf8(std::string(engine.fault.message())));
  const auto [loaded_bytes, total_bytes] = LoadedAndTotalBytes(engine.ranks);
  status.mutable_progress()->set_activity("restarting the ranks");
  status.mutable_progress()->set_done_bytes(loaded_bytes);
  status.mutable_progress()->set_total_bytes(total_bytes);
}

std::vector<v1::PoolStatus> CountPools(const std::vector<RankStatus>& ranks) {
  std::vector<v1::PoolStatus> pools;
  for (int index = 0; const RankStatus& rank : ranks) {
    std::ifstream maps("/proc/" + std::to_string(rank.pid) + "/numa_maps");
    const std::vector<std::map<int, int64_t>> pages = CountPoolPages(maps, rank.pools);
    for (size_t i = 0; i < pages.size(); ++i) {
      v1::PoolStatus& pool = pools.emplace_back();
      pool.set_rank(index);
      pool.set_name(rank.pools[i].name);
      pool.set_bytes(rank.pools[i].bytes);
      pool.mutable_pages()->insert(pages[i].begin(), pages[i].end());
    }
    ++index;
  }
  return pools;
}

v1::DraftStatus DraftStatusOf(const DraftUse& use) {
  v1::DraftStatus status;
  status.set_drafted_tokens(use.drafted_tokens);
  status.set_accepted_tokens(use.accepted_tokens);
  status.set_acceptance_rate(static_cast<double>(use.accepted_tokens) /
                             static_cast<double>(std::max<int64_t>(use.drafted_tokens, 1)));
  status.set_gain(use.seconds > 0 ? use.plain_seconds / use.seconds : 1);
  return status;
}

}  // namespace

Service::Service(const std::string& model_name) : model_name_(ToValidUtf8(model_name)) {}

void Service::SetProgress(const v1::Progress& progress) {
  const std::lock_guard lock(mutex_);
  progress_ = progress;
}

void Service::SetReady(TextModel text, v1::Plan plan, std::shared_ptr<Engine> engine,
                       v1::Topology topology, ImageInput images) {
  ConstraintCompiler constraints(text.tokenizer);
  const std::lock_guard lock(mutex_);
  model_ =
      std::make_shared<Model>(Model{std::move(text), std::move(constraints), std::move(plan),
                                    std::move(engine), std::move(topology), std::move(images)});
  state_ = v1::STATE_READY;
}

void Service::SetFailed(const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  error_ = ToValidUtf8(std::string(failure.message()));
  state_ = v1::STATE_FAILED;
}

void Service::SetStopping() {
  const std::lock_guard lock(mutex_);
  state_ = v1::STATE_STOPPING;
}

absl::StatusOr<std::shared_ptr<const Service::Model>> Service::ReadyModel() const {
  const std::lock_guard lock(mutex_);
  switch (state_) {
    case v1::STATE_READY:
      return model_;
    case v1::STATE_LOADING:
      return absl::UnavailableError("the model is still loading");
    case v1::STATE_FAILED:
      return absl::UnavailableError("the server has failed: " + error_);
    default:
      return absl::UnavailableError(kStopping);
  }
}

absl::StatusOr<std::unique_ptr<Generation>> Service::Generate(
    const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const {
  ASSIGN_OR_RETURN(auto prepared, Prepare(request, is_abandoned));
  return Generation::Start(request, std::move(prepared));
}

absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Service::Prepare(
    const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const {
  auto prepared = Guarded([&] { return MakePrepared(request, is_abandoned); });
  if (!prepared.ok()) metrics_->NoteRefusal();
  return prepared;
}

absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Service::MakePrepared(
    const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, ReadyModel());
  if (request.reasoning_budget() < 0)
    return ParameterError("reasoning_budget", "must be 0 or more");
  PreparedPrompt prepared{model->engine, metrics_, model->text.tokenizer, model->plan.context(),
                          model->plan.parallel()};
  Prompt& prompt = prepared.prompt;
  TokenRequest& tokens = prepared.tokens;
  ASSIGN_OR_RETURN(prompt, ReadPrompt(model->text, request, model->images));
  ASSIGN_OR_RETURN(tokens, MakeTokenRequest(request, prompt, model->text));
  // The engine checks this too, but only after the work below, and perhaps after a reply has begun.
  RETURN_IF_ERROR(ValidateRequest(tokens, VocabularyOf(model->plan), prepared.context));

  const auto has_stopped = [&] { return model->engine->status().state == EngineState::kStopped; };
  auto constraint = model->constraints.Compile(request, prompt, model->text, [&] {
    return has_stopped() || (is_abandoned && is_abandoned());
  });
  if (!constraint.ok() && has_stopped()) return absl::UnavailableError(kStopping);
  ASSIGN_OR_RETURN(prepared.constraint, std::move(constraint));

  for (const PromptImage& image : prompt.images) {
    // The decoders are in C, so the guard does not see what they allocate.
    if (!HasSpareMemory(image.header.buffer_bytes)) return absl::UnavailableError(kOutOfMemory);
  }
  ASSIGN_OR_RETURN(tokens.images, DecodeImages(std::exchange(prompt.images, {}), model->images));
  prepared.engine_bytes = EngineBytes(tokens);
  return std::make_shared<const PreparedPrompt>(std::move(prepared));
}

absl::StatusOr<Prompt> Service::Render(const v1::GenerateRequest& request) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, ReadyModel());
  return ReadPrompt(model->text, request, model->images);
}

absl::StatusOr<Tokenizer> Service::GetTokenizer() const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, ReadyModel());
  return model->text.tokenizer;
}

absl::StatusOr<v1::TokenizeResponse> Service::Tokenize(const v1::TokenizeRequest& request) const {
  ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, ReadyModel());
  ASSIGN_OR_RETURN(Prompt prompt, ReadPrompt(model->text, request, model->images));
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  response.set_text(std::move(prompt.text));
  return response;
}

v1::StatusResponse Service::Status() const {
  v1::StatusResponse status;
  status.set_version(Version());
  status.set_model(model_name_);

  std::unique_lock lock(mutex_);
  status.set_state(state_);
  status.set_error(error_);
  if (state_ == v1::STATE_LOADING) *status.mutable_progress() = progress_;
  const std::shared_ptr<const Model> model = model_;
  lock.unlock();
  if (model == nullptr) return status;

  const EngineStatus engine = model->engine->status();
  if (status.state() == v1::STATE_READY && engine.state == EngineState::kRecovering) {
    DescribeRecovery(engine, status);
  }
  const SchedulerStatus& scheduler = engine.scheduler;
  status.set_restarts(engine.restarts);
  for (const RankStatus& rank : engine.ranks) status.add_locked_bytes(rank.locked_bytes);
  status.set_kv_pages_used(scheduler.kv_pages_used);
  *status.mutable_plan() = model->plan;
  status.set_running_requests(scheduler.running);
  status.set_queued_requests(scheduler.queued);
  status.set_prompt_tokens(scheduler.prompt_tokens);
  status.set_generated_tokens(scheduler.generated_tokens);
  status.set_cached_tokens(scheduler.cached_tokens);
  if (model->plan.speculate() != "off") *status.mutable_drafts() = DraftStatusOf(scheduler.drafts);
  if (std::ranges::any_of(model->plan.ranks(), &v1::RankPlan::has_tiers)) {
    v1::ExpertStatus& experts = *status.mutable_experts();
    *experts.mutable_traffic() = scheduler.tiers.traffic;
    experts.set_hit_rate(HitRate(scheduler.tiers.traffic));
    experts.set_last_path(scheduler.tiers.path);
    experts.set_last_chunk_tokens(scheduler.tiers.chunk_rows);
  }
  return status;
}

v1::StatusResponse Service::StatusWithPools(std::chrono::seconds tolerated_age) const {
  v1::StatusResponse status = Status();
  const absl::StatusOr<std::shared_ptr<const Model>> model = ReadyModel();
  if (!model.ok() || status.state() != v1::STATE_READY) return status;
  const std::lock_guard lock(counting_);
  const auto now = std::chrono::steady_clock::now();
  if (!last_count_ || now - last_count_->time >= tolerated_age) {
    last_count_ = {now, CountPools((*model)->engine->status().ranks)};
  }
  status.mutable_pools()->Add(last_count_->pools.begin(), last_count_->pools.end());
  return status;
}

v1::Topology Service::Topology() const {
  const std::lock_guard lock(mutex_);
  return model_ != nullptr ? model_->topology : v1::Topology();
}

}  // namespace yoke
