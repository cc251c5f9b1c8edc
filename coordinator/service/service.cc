#include "coordinator/service/service.h"

#include <algorithm>
#include <climits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "common/files/metadata.h"
#include "coordinator/memory/memory_guard.h"
#include "coordinator/scheduler/validation.h"
#include "coordinator/service/engine_report.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/service/prompt.h"
#include "coordinator/service/version.h"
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

std::vector<std::string> AsValidUtf8(std::vector<std::string> texts) {
  for (std::string& text : texts) text = ToValidUtf8(text);
  return texts;
}

std::string MessageOf(const absl::Status& failure) {
  return ToValidUtf8(std::string(failure.message()));
}

}  // namespace

Service::Service(std::vector<std::string> names, ServiceOptions options)
    : names_(AsValidUtf8(std::move(names))),
      options_(std::move(options)),
      models_(names_.size()),
      load_errors_(names_.size()) {}

void Service::Describe(int model, std::shared_ptr<const Frontend> frontend, const v1::Plan& plan) {
  const std::lock_guard lock(mutex_);
  models_[model] = {model, std::move(frontend), plan.context(), plan.parallel(),
                    VocabularyOf(plan)};
}

void Service::SetProgress(const v1::Progress& progress) {
  const std::lock_guard lock(mutex_);
  progress_ = progress;
}

void Service::SetReady(int model, const std::shared_ptr<const Frontend>& frontend, v1::Plan plan,
                       std::shared_ptr<Engine> engine, v1::Topology topology) {
  Describe(model, frontend, plan);
  const std::lock_guard lock(mutex_);
  current_ = model;
  engine_ = std::move(engine);
  plan_ = std::move(plan);
  topology_ = std::move(topology);
  load_errors_[model].clear();
  totals_.set_loads(totals_.loads() + 1);
  MoveTo(v1::STATE_READY);
  leases_.SetResident(std::make_shared<ResidentModel>(model, plan_.context(), frontend, engine_));
}

std::optional<ModelLeases::Change> Service::TakeChange(
    std::optional<std::chrono::milliseconds> idle_limit) {
  return leases_.TakeChange(idle_limit);
}

void Service::SetUnloaded() {
  std::shared_ptr<Engine> engine;  // Its destructor writes files, so it runs after the lock's.
  const std::lock_guard lock(mutex_);
  engine.swap(engine_);
  if (engine != nullptr) AddTotals(engine->status(), totals_);
  MoveTo(v1::STATE_UNLOADED);
}

void Service::SetSwapping(int model) {
  const std::lock_guard lock(mutex_);
  current_ = model;
  progress_.Clear();
  MoveTo(v1::STATE_SWAPPING);
}

void Service::SetLoadFailed(int model, const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  load_errors_[model] = MessageOf(failure);
  MoveTo(v1::STATE_UNLOADED);
  leases_.Refuse(model,
                 absl::UnavailableError(absl::StrCat("the model ", names_[model],
                                                     " cannot be loaded: ", MessageOf(failure))));
}

void Service::SetFailed(const absl::Status& failure) {
  const std::lock_guard lock(mutex_);
  error_ = MessageOf(failure);
  state_ = v1::STATE_FAILED;
  leases_.Close(Refusal());
}

void Service::SetStopping() {
  const std::lock_guard lock(mutex_);
  MoveTo(v1::STATE_STOPPING);
  leases_.Close(Refusal());
}

void Service::MoveTo(v1::State state) {
  if (!is_ending()) state_ = state;
}

absl::Status Service::Refusal() const {
  switch (state_) {
    case v1::STATE_LOADING:
      return absl::UnavailableError("the model is still loading");
    case v1::STATE_FAILED:
      return absl::UnavailableError("the server has failed: " + error_);
    case v1::STATE_STOPPING:
      return absl::UnavailableError(kStopping);
    default:
      return absl::OkStatus();
  }
}

bool Service::HasStopped() const {
  const std::lock_guard lock(mutex_);
  return is_ending() && engine_ == nullptr;
}

absl::StatusOr<int> Service::IndexOf(const std::string& name) const {
  if (names_.size() == 1 || name.empty()) return 0;
  const auto found = std::ranges::find(names_, name);
  if (found != names_.end()) return static_cast<int>(found - names_.begin());
  return ParameterError(
      "model",
      absl::StrCat(Quoted(name), " was not found; there are ", absl::StrJoin(names_, ", ")),
      absl::StatusCode::kNotFound);
}

absl::StatusOr<ServedModel> Service::Find(const std::string& name) const {
  ASSIGN_OR_RETURN(const int index, IndexOf(name));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(Refusal());
  return models_[index];
}

absl::StatusOr<std::unique_ptr<Generation>> Service::Generate(
    const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const {
  ASSIGN_OR_RETURN(auto prepared, Prepare(request, is_abandoned));
  ASSIGN_OR_RETURN(auto lease, Lease(*prepared));
  return Generation::Start(request, std::move(prepared), std::move(lease));
}

absl::StatusOr<std::shared_ptr<ModelLeases::Lease>> Service::Lease(
    const PreparedPrompt& prepared) const {
  std::optional<int> most_waiting = options_.max_queue;
  if (most_waiting)
    most_waiting = std::min(*most_waiting, INT_MAX - prepared.slots) + prepared.slots;
  auto lease = leases_.Request(prepared.model, most_waiting);
  if (!lease.ok()) metrics_->NoteRefusal();
  return lease;
}

absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Service::Prepare(
    const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const {
  auto prepared = Guarded([&] { return MakePrepared(request, is_abandoned); });
  if (!prepared.ok()) metrics_->NoteRefusal();
  return prepared;
}

absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Service::MakePrepared(
    const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const {
  ASSIGN_OR_RETURN(const ServedModel model, Find(request.model()));
  if (request.reasoning_budget() < 0)
    return ParameterError("reasoning_budget", "must be 0 or more");
  const auto& [text, images, without_images, constraints] = *model.frontend;
  PreparedPrompt prepared{model.index, model.frontend, metrics_, model.slots};
  Prompt& prompt = prepared.prompt;
  TokenRequest& tokens = prepared.tokens;
  ASSIGN_OR_RETURN(prompt, ReadPrompt(text, request, images, options_.defaults));
  ASSIGN_OR_RETURN(tokens, MakeTokenRequest(request, prompt, text, options_.defaults));
  // The engine checks this too, but only after the work below, perhaps after a swap, and perhaps
  // after a reply has begun.
  RETURN_IF_ERROR(ValidateRequest(tokens, model.vocabulary, model.context));

  const auto gives_up = [&] { return HasStopped() || (is_abandoned && is_abandoned()); };
  auto constraint = constraints.Compile(request, prompt, text, gives_up);
  if (!constraint.ok() && HasStopped()) return absl::UnavailableError(kStopping);
  ASSIGN_OR_RETURN(prepared.constraint, std::move(constraint));

  for (const PromptImage& image : prompt.images) {
    // The decoders are in C, so the guard does not see what they allocate.
    if (!HasSpareMemory(image.header.buffer_bytes)) return absl::UnavailableError(kOutOfMemory);
  }
  ASSIGN_OR_RETURN(tokens.images, DecodeImages(std::exchange(prompt.images, {}), images));
  prepared.engine_bytes = EngineBytes(tokens);
  return std::make_shared<const PreparedPrompt>(std::move(prepared));
}

absl::StatusOr<Prompt> Service::Render(const v1::GenerateRequest& request) const {
  ASSIGN_OR_RETURN(const ServedModel model, Find(request.model()));
  return ReadPrompt(model.frontend->text, request, model.frontend->images, options_.defaults);
}

absl::StatusOr<v1::TokenizeResponse> Service::Tokenize(const v1::TokenizeRequest& request) const {
  ASSIGN_OR_RETURN(const ServedModel model, Find(request.model()));
  const Frontend& frontend = *model.frontend;
  ASSIGN_OR_RETURN(Prompt prompt,
                   ReadPrompt(frontend.text, request, frontend.images, options_.defaults));
  v1::TokenizeResponse response;
  response.mutable_token_ids()->Assign(prompt.tokens.begin(), prompt.tokens.end());
  response.set_text(std::move(prompt.text));
  return response;
}

v1::StatusResponse Service::Status() const {
  const std::lock_guard lock(mutex_);
  v1::StatusResponse status = totals_;
  status.set_version(Version());
  status.set_model(names_[current_]);
  status.set_state(state_);
  status.set_error(error_);
  if (state_ == v1::STATE_LOADING || state_ == v1::STATE_SWAPPING) {
    *status.mutable_progress() = progress_;
  }
  if (engine_ != nullptr) {
    const EngineStatus engine = engine_->status();
    AddTotals(engine, status);
    DescribeEngine(engine, plan_, status);
  }
  for (int index = 0; index < std::ssize(names_); ++index) {
    v1::ModelStatus& model = *status.add_models();
    model.set_name(names_[index]);
    model.set_context(models_[index].context);
    model.set_loaded(engine_ != nullptr && index == current_);
    model.set_waiting_requests(leases_.CountWaiting(index));
    model.set_error(load_errors_[index]);
    status.set_queued_requests(status.queued_requests() + model.waiting_requests());
  }
  return status;
}

v1::StatusResponse Service::StatusWithPools(std::chrono::seconds tolerated_age) const {
  v1::StatusResponse status = Status();
  if (status.state() != v1::STATE_READY) return status;
  const std::lock_guard counting(counting_);
  const auto now = std::chrono::steady_clock::now();
  if (!last_count_ || last_count_->load != status.loads() ||
      now - last_count_->time >= tolerated_age) {
    std::unique_lock lock(mutex_);
    if (engine_ == nullptr || totals_.loads() != status.loads()) return status;
    const std::vector<RankStatus> ranks = engine_->status().ranks;
    lock.unlock();
    last_count_ = {status.loads(), now, CountPools(ranks)};
  }
  status.mutable_pools()->Add(last_count_->pools.begin(), last_count_->pools.end());
  return status;
}

v1::Topology Service::Topology() const {
  const std::lock_guard lock(mutex_);
  return topology_;
}

}  // namespace yoke
