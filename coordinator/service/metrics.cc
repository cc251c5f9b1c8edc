#include "coordinator/service/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <tuple>
#include <vector>

#include "coordinator/service/states.h"

namespace yoke {
namespace {

using prometheus::Labels;
using prometheus::Registry;

constexpr int64_t kPageBytes = 4096;
constexpr std::array kOutcomeNames = {"finished", "cancelled", "failed", "refused"};

// Its bounds are 1, 2 and 5 times the powers of ten, from a millisecond to 500 s.
prometheus::Histogram& AddLatency(Registry& registry, const char* name, const char* help) {
  std::vector<double> bounds;
  for (int milliseconds = 1; milliseconds <= 100'000; milliseconds *= 10) {
    for (const int factor : {1, 2, 5}) bounds.push_back(factor * milliseconds / 1000.0);
  }
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, bounds);
}

// Figures that are kept elsewhere, as they are now. Calls with one name make one family.
class Snapshot {
 public:
  template <typename Number>
  void Gauge(const char* name, const char* help, Number value, const Labels& labels = {}) {
    auto& family = prometheus::BuildGauge().Name(name).Help(help).Register(registry_);
    family.Add(labels).Set(static_cast<double>(value));
  }

  void Counter(const char* name, const char* help, int64_t value, const Labels& labels = {}) {
    auto& family = prometheus::BuildCounter().Name(name).Help(help).Register(registry_);
    family.Add(labels).Increment(static_cast<double>(value));
  }

  const Registry& registry() const { return registry_; }

 private:
  Registry registry_;
};

void AddState(const v1::StatusResponse& status, Snapshot& out) {
  out.Gauge("yoke_info", "Always 1.", 1,
            {{"model", status.model()}, {"version", status.version()}});
  for (int state = v1::STATE_LOADING; state <= v1::State_MAX; ++state) {
    out.Gauge("yoke_state", "1 for the server's state, and 0 for the others.",
              state == status.state(), {{"state", StateName(static_cast<v1::State>(state))}});
  }
  out.Counter("yoke_restarts_total", "Restarts of the ranks.", status.restarts());
  out.Counter("yoke_loads_total", "Loads of a model, the first included.", status.loads());
  for (const v1::ModelStatus& model : status.models()) {
    const Labels labels = {{"model", model.name()}};
    out.Gauge("yoke_model_loaded", "1 for the model that is loaded.", model.loaded(), labels);
    out.Gauge("yoke_model_waiting_requests", "Requests that wait for their model's turn.",
              model.waiting_requests(), labels);
  }
}

void AddWork(const v1::StatusResponse& status, Snapshot& out) {
  out.Gauge("yoke_running_requests", "Requests that hold a slot.", status.running_requests());
  out.Gauge("yoke_queued_requests", "Requests that wait for a slot.", status.queued_requests());
  out.Counter("yoke_generated_tokens_total", "Tokens of replies.", status.generated_tokens());
  for (const auto& [source, tokens] :
       {std::pair{"computed", status.prompt_tokens()}, {"cached", status.cached_tokens()}}) {
    out.Counter("yoke_prompt_tokens_total", "Tokens of prompts.", tokens, {{"source", source}});
  }
  const auto prompts = static_cast<double>(status.prompt_tokens() + status.cached_tokens());
  out.Gauge("yoke_prompt_hit_ratio", "The part of all prompts' tokens that was cached.",
            prompts > 0 ? static_cast<double>(status.cached_tokens()) / prompts : 0);
  out.Gauge("yoke_kv_pages", "KV pages of 64 tokens.", status.plan().kv_pages());
  out.Gauge("yoke_kv_pages_used", "KV pages that open requests hold.", status.kv_pages_used());
}

void AddExperts(const v1::ExpertStatus& experts, Snapshot& out) {
  const v1::ExpertTraffic& traffic = experts.traffic();
  for (const auto& [tier, bytes] : {std::pair{"vram", traffic.vram_bytes()},
                                    {"hot", traffic.hot_bytes()},
                                    {"cold", traffic.cold_bytes()},
                                    {"file", traffic.file_bytes()}}) {
    out.Counter("yoke_expert_read_bytes_total", "Experts that steps needed, by where they lay.",
                bytes, {{"tier", tier}});
  }
  out.Counter("yoke_expert_pcie_bytes_total", "Experts sent to a GPU.", traffic.pcie_bytes());
  out.Gauge("yoke_expert_hit_ratio", "The part of all experts' bytes that was in VRAM.",
            experts.hit_rate());
}

void AddDrafts(const v1::DraftStatus& drafts, Snapshot& out) {
  out.Counter("yoke_draft_tokens_total", "Tokens that were drafted.", drafts.drafted_tokens());
  out.Counter("yoke_draft_accepted_tokens_total", "Drafted tokens that were right.",
              drafts.accepted_tokens());
  out.Gauge("yoke_draft_acceptance_ratio", "The part of all drafted tokens that was right.",
            drafts.acceptance_rate());
  out.Gauge("yoke_draft_gain", "How many times faster lone replies came, by estimate.",
            drafts.gain());
}

void AddDisk(const v1::DiskStatus& disk, Snapshot& out) {
  out.Gauge("yoke_disk_budget_bytes", "The most that conversations may take on disk.",
            disk.budget_bytes());
  out.Gauge("yoke_disk_stored_bytes", "What they take.", disk.stored_bytes());
  out.Gauge("yoke_disk_pending_nodes", "KV pages and checkpoints that are yet to be written.",
            disk.pending_nodes());
  out.Counter("yoke_disk_restored_tokens_total", "Tokens that were read instead of computed.",
              disk.restored_tokens());
  for (const auto& [operation, bytes, failures] :
       {std::tuple{"read", disk.read_bytes(), disk.failed_reads()},
        {"write", disk.written_bytes(), disk.failed_writes()}}) {
    const Labels labels = {{"operation", operation}};
    out.Counter("yoke_disk_bytes_total", "KV pages and checkpoints read or written.", bytes,
                labels);
    out.Counter("yoke_disk_failures_total", "Files that were damaged, or could not be written.",
                failures, labels);
  }
}

void AddMemory(const v1::StatusResponse& status, Snapshot& out) {
  for (int index = 0; const v1::RankPlan& rank : status.plan().ranks()) {
    const v1::MemoryBudget& memory = rank.memory();
    for (const auto& [use, bytes] : {std::pair{"weights", memory.weight_bytes()},
                                     {"kv", memory.kv_bytes()},
                                     {"working", memory.working_bytes()},
                                     {"runtime", memory.runtime_bytes()}}) {
      out.Gauge("yoke_reserved_bytes", "VRAM of a GPU rank, or RAM of a CPU rank.", bytes,
                {{"rank", std::to_string(index)},
                 {"device", rank.gpu() < 0 ? "cpu" : "gpu" + std::to_string(rank.gpu())},
                 {"use", use}});
    }
    ++index;
  }
  for (int rank = 0; rank < status.locked_bytes_size(); ++rank) {
    out.Gauge("yoke_locked_bytes", "How much of a rank's pools is page-locked.",
              status.locked_bytes(rank), {{"rank", std::to_string(rank)}});
  }
  for (const v1::PoolStatus& pool : status.pools()) {
    Labels labels = {{"rank", std::to_string(pool.rank())}, {"pool", pool.name()}};
    out.Gauge("yoke_pool_bytes", "The size of a pool in RAM.", pool.bytes(), labels);
    for (const auto& [node, pages] : pool.pages()) {
      labels["node"] = std::to_string(node);
      out.Gauge("yoke_pool_resident_bytes", "What a pool has on a NUMA node.", pages * kPageBytes,
                labels);
    }
  }
}

}  // namespace

struct Metrics::Instruments {
  Instruments() {
    auto& family = prometheus::BuildCounter()
                       .Name("yoke_requests_total")
                       .Help("Requests that have ended. Each choice of an HTTP request is one.")
                       .Register(registry);
    for (const char* name : kOutcomeNames) outcomes.push_back(&family.Add({{"outcome", name}}));
  }

  Registry registry;
  std::vector<prometheus::Counter*> outcomes;
  prometheus::Histogram& first_token = AddLatency(
      registry, "yoke_first_token_seconds", "From joining the queue to a reply's first token.");
  prometheus::Histogram& next_token =
      AddLatency(registry, "yoke_next_token_seconds", "Between the tokens of a reply.");
  prometheus::Histogram& request = AddLatency(
      registry, "yoke_request_seconds", "From joining the queue to the end of a finished request.");
};

Metrics::Metrics() : instruments_(std::make_unique<Instruments>()) {}
Metrics::~Metrics() = default;

void Metrics::NoteFirstToken(Seconds since_submission) {
  instruments_->first_token.Observe(since_submission.count());
}

void Metrics::NoteNextToken(Seconds since_last) {
  instruments_->next_token.Observe(since_last.count());
}

void Metrics::NoteRefusal() { NoteEnd(Outcome::kRefused, {}); }

void Metrics::NoteEnd(Outcome outcome, Seconds since_submission) {
  instruments_->outcomes[static_cast<size_t>(outcome)]->Increment();
  if (outcome == Outcome::kFinished) instruments_->request.Observe(since_submission.count());
}

std::string Metrics::Render(const v1::StatusResponse& status) const {
  Snapshot snapshot;
  AddState(status, snapshot);
  AddWork(status, snapshot);
  if (status.has_experts()) AddExperts(status.experts(), snapshot);
  if (status.has_drafts()) AddDrafts(status.drafts(), snapshot);
  if (status.has_disk()) AddDisk(status.disk(), snapshot);
  AddMemory(status, snapshot);
  const prometheus::TextSerializer serializer;
  return serializer.Serialize(snapshot.registry().Collect()) +
         serializer.Serialize(instruments_->registry.Collect());
}

}  // namespace yoke
