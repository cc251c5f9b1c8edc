#include "coordinator/grammar/reply_compiler.h"

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>
#include <thread>

#include "absl/strings/str_cat.h"
#include "coordinator/grammar/reply_grammar.h"
#include "coordinator/grammar/validator.h"
#include "coordinator/memory/memory_guard.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Outcome = absl::StatusOr<std::shared_ptr<const CompiledForm>>;

constexpr size_t kCacheBytes = 16 << 20;
constexpr auto kMaxWait = std::chrono::seconds(60);
constexpr auto kPollInterval = std::chrono::milliseconds(20);

absl::Status Check(const SchemaDocument* schema, std::string_view text,
                   const std::string& subject) {
  if (schema == nullptr) return absl::OkStatus();
  const absl::StatusOr<nlohmann::ordered_json> value = ParseJsonValue(text, subject);
  if (!value.ok()) return absl::AbortedError(value.status().message());
  absl::Status status = Validate(schema->root(), *value);
  if (status.ok()) return status;
  return absl::AbortedError(
      absl::StrCat(subject, " does not follow its schema: it ", status.message()));
}

Outcome CompileNow(const ReplyForm& form, MaskCompiler& compiler) {
  ReplyShape shape = {.layout = form.layout,
                      .ruled_out = form.ruled_out,
                      .shows_answer_names = form.shows_answer_names,
                      .needs_call = form.needs_call,
                      .follows_reasoning = form.follows_reasoning};
  std::shared_ptr<const SchemaDocument> answer;
  if (!form.answer_schema.empty()) {
    ASSIGN_OR_RETURN(answer, SchemaDocument::Read(form.answer_schema, "the schema of the reply"));
    shape.answer = answer.get();
  }
  std::vector<std::shared_ptr<const SchemaDocument>> schemas;
  decltype(CompiledForm::tools) tools;
  for (const auto& [name, text, is_strict] : form.tools) {
    const auto schema = SchemaDocument::Read(text, "the schema of the tool " + Excerpt(name));
    if (is_strict) RETURN_IF_ERROR(schema.status());
    schemas.push_back(schema.value_or(nullptr));
    shape.tools.push_back({name, schemas.back().get(), is_strict});
    tools.emplace(name, is_strict ? schemas.back() : nullptr);
  }
  ASSIGN_OR_RETURN(ReplyGrammar grammar, MakeReplyGrammar(shape));
  ASSIGN_OR_RETURN(TokenMasks masks, compiler.Compile(grammar.ebnf, std::move(grammar.keys)));
  return std::make_shared<const CompiledForm>(
      CompiledForm{std::move(masks), std::move(answer), std::move(tools)});
}

size_t SizeBytes(const ReplyForm& form, const CompiledForm& compiled) {
  size_t bytes = form.answer_schema.size() + compiled.masks.size_bytes();
  for (const std::string& name : form.ruled_out) bytes += name.size();
  if (compiled.answer != nullptr) bytes += compiled.answer->size_bytes();
  for (const ReplyForm::Tool& tool : form.tools) bytes += tool.name.size() + tool.schema.size();
  for (const auto& [name, schema] : compiled.tools) {
    if (schema != nullptr) bytes += schema->size_bytes();
  }
  return bytes;
}

}  // namespace

absl::Status CompiledForm::CheckAnswer(std::string_view text) const {
  return Check(answer.get(), text, "the model's reply");
}

absl::Status CompiledForm::CheckCall(std::string_view name, std::string_view arguments_json) const {
  const std::string subject = "the model's call of " + Excerpt(name);
  const auto tool = tools.find(name);
  if (tool == tools.end())
    return absl::AbortedError(subject + " is one that tool_choice rules out");
  return Check(tool->second.get(), arguments_json, subject);
}

struct ReplyCompiler::State {
  struct Job {
    ReplyForm form;
    std::optional<Outcome> outcome;
    size_t size_bytes = 0;
  };

  // The job for `form` if there is one, or else a new one if none is running. Needs the lock.
  static std::shared_ptr<const Job> Find(const std::shared_ptr<State>& self,
                                         const ReplyForm& form) {
    auto& cache = self->cache;
    const auto cached = std::ranges::find_if(cache, [&](auto& job) { return job->form == form; });
    if (cached != cache.end()) {
      cache.splice(cache.begin(), cache, cached);
      return cache.front();
    }
    if (self->running != nullptr) return self->running->form == form ? self->running : nullptr;
    self->Trim(0);
    auto job = std::make_shared<Job>(Job{form});
    // XGrammar cannot be interrupted, so nothing joins the thread, which owns all that it uses.
    std::thread([self, job] { self->Run(job); }).detach();
    return self->running = job;
  }

  void Run(const std::shared_ptr<Job>& job) {
    Outcome outcome = Guarded([&] {
      if (!compiler) compiler.emplace(tokenizer);
      return CompileNow(job->form, *compiler);
    });
    const size_t size_bytes = outcome.ok() ? SizeBytes(job->form, **outcome) : 0;
    const std::lock_guard lock(mutex);
    if (outcome.ok()) {
      cached_bytes += job->size_bytes = size_bytes;
      cache.push_front(job);
      // However large, it stays until the next job, since its client is likely to send it again.
      // But if memory is short, it could keep the requests out that would bring that job.
      Trim(HasSpareMemory(static_cast<int64_t>(size_bytes)) ? 1 : 0);
    }
    job->outcome = std::move(outcome);
    running = nullptr;
    finished.notify_all();
  }

  void Trim(size_t kept_entries) {
    for (; cached_bytes > kCacheBytes && cache.size() > kept_entries; cache.pop_back()) {
      cached_bytes -= cache.back()->size_bytes;
    }
  }

  const Tokenizer tokenizer;
  std::optional<MaskCompiler> compiler;  // Only the running job uses it.

  std::mutex mutex;  // Guards the rest, and the jobs' outcomes.
  std::condition_variable finished;
  std::shared_ptr<const Job> running;
  std::list<std::shared_ptr<const Job>> cache;  // The most recently used first.
  size_t cached_bytes = 0;
};

ReplyCompiler::ReplyCompiler(const Tokenizer& tokenizer) : state_(new State{tokenizer}) {}

Outcome ReplyCompiler::Compile(const ReplyForm& form,
                               const std::function<bool()>& is_abandoned) const {
  const auto deadline = std::chrono::steady_clock::now() + kMaxWait;
  std::shared_ptr<const State::Job> job;
  while (std::chrono::steady_clock::now() < deadline) {
    std::unique_lock lock(state_->mutex);
    try {
      if (job == nullptr) job = State::Find(state_, form);
    } catch (const std::system_error&) {
      return absl::UnavailableError(
          "the server cannot start a thread to compile the schemas just now");
    }
    if (job != nullptr && job->outcome) return *job->outcome;
    state_->finished.wait_for(lock, kPollInterval);
    lock.unlock();
    if (is_abandoned && is_abandoned()) {
      return absl::CancelledError("the request ended while its schemas were being compiled");
    }
  }
  return absl::UnavailableError(
      absl::StrCat("the schemas were not compiled within ", kMaxWait.count(), " s"));
}

}  // namespace yoke
