#include "worker/step_runner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "common/model/cache_layout.h"
#include "common/model/sharding.h"
#include "worker/step_checker.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

absl::Status Aborted() { return absl::AbortedError("the rank was stopped"); }

// A prompt of `rows` zeros in slot 0.
internal::Step WarmUpStep(int rows) {
  internal::Step step;
  internal::Admission& admission = *step.add_admissions();
  admission.mutable_tokens()->Resize(rows, 0);
  admission.set_prompt_length(rows);
  admission.mutable_sampling()->set_repetition_penalty(1);
  admission.mutable_sampling()->set_top_p(1);
  internal::PageGrant& grant = *step.add_grants();
  for (int page = 0; page < DivideUp(rows, kPageTokens); ++page) grant.add_pages(page);
  internal::Chunk& chunk = *step.add_chunks();
  chunk.set_rows(rows);
  chunk.set_outputs(1);
  return step;
}

class RingRunner final : public StepRunner {
 public:
  RingRunner(const ModelSpec& model, const v1::Plan& plan, int rank,
             std::unique_ptr<Backend> backend, std::unique_ptr<Collectives> collectives)
      : collectives_(std::move(collectives)),
        backend_(std::move(backend)),
        rank_(rank),
        checker_(plan, model) {}

  absl::Status Start(const ModelSpec& model, const v1::Plan& plan, const RankLayout& layout,
                     const LoadProgress& progress, const RankSetting& setting) {
    staging_layout_ = layout.staging;
    for (Flight& flight : flights_) {
      ASSIGN_OR_RETURN(flight.staging, backend_->AllocateHost(layout.staging.bytes));
      flight.done = backend_->MakeFence();
    }
    ASSIGN_OR_RETURN(auto loaded, LoadRank({*backend_, collectives_.get(), rank_}, model, plan,
                                           layout, progress, setting));
    executor_ = std::make_unique<Executor>(std::move(loaded), plan);
    // A GPU would wait for a slower rank inside a kernel, which a display's watchdog may kill.
    if (setting.await_peers) setting.await_peers();
    RETURN_IF_ERROR(WarmUpPrompts(plan));
    const int page_buffers = setting.portable_layout.buffers().checkpoint_page() + 1;
    checker_ = StepChecker(plan, model, setting.transfer_buffers != nullptr ? page_buffers : 0);
    if (executor_->offload() != nullptr) executor_->offload()->uses().Forget();
    return executor_->CaptureDecoding();
  }

  absl::Status Submit(const internal::Step& step) override {
    ASSIGN_OR_RETURN(Flight* const flight, AwaitFlight(submitted_, [&] {
                       return submitted_ - reported_ < kStepsInFlight;
                     }));
    RETURN_IF_ERROR(checker_.Accept(step));
    flight->number = step.number();
    flight->has_transfers = step.has_transfers();
    flight->arrival = Clock::now();
    flight->top_logprobs.clear();
    const auto expect = [&](int slot, int outputs) {
      flight->top_logprobs.insert(flight->top_logprobs.end(), executor_->samples() ? outputs : 0,
                                  checker_.top_logprobs(slot));
    };
    for (const internal::Chunk& chunk : step.chunks()) expect(chunk.slot(), chunk.outputs());
    for (int depth = 0; depth < step.draft().depth(); ++depth) {
      for (const auto& sequence : step.draft().sequences()) expect(sequence.slot(), 1);
    }
    Staging staging(*backend_, flight->staging.get(), staging_layout_);
    ASSIGN_OR_RETURN(flight->traffic, executor_->Queue(step, staging));
    flight->outputs = staging.Download(executor_->sampled(), std::ssize(flight->top_logprobs));
    flight->done->Record();
    Advance(submitted_);
    executor_->UseIdleTime(step);
    return absl::OkStatus();
  }

  absl::StatusOr<internal::StepReport> NextReport() override {
    ASSIGN_OR_RETURN(const Flight* flight,
                     AwaitFlight(reported_, [&] { return reported_ < submitted_; }));
    // Waiting for a fence would spin on a core that the CPU's experts need.
    constexpr std::chrono::seconds kPatience{2};
    if (flight->traffic.valid()) flight->traffic.wait_for(kPatience);
    RETURN_IF_ERROR(flight->done->Wait());
    RETURN_IF_ERROR(executor_->status());
    if (collectives_) RETURN_IF_ERROR(collectives_->status());
    internal::StepReport report = ReportOf(*flight);
    const Clock::time_point start = std::max(flight->arrival, last_end_);
    report.set_idle_seconds(std::chrono::duration<double>(start - last_end_).count());
    last_end_ = Clock::now();
    report.set_seconds(std::chrono::duration<double>(last_end_ - start).count());
    Advance(reported_);
    return report;
  }

  void Abort() override {
    {
      const std::lock_guard lock(mutex_);
      aborted_ = true;
    }
    changed_.notify_all();
    if (collectives_) collectives_->Abort();
    executor_->Abort();
  }

  const HostPools& pools() const override { return executor_->pools(); }

  std::vector<int64_t> TakeExpertUses() override {
    ExpertOffload* offload = executor_->offload();
    return offload != nullptr ? offload->uses().Totals() : std::vector<int64_t>();
  }

 private:
  // A step between Submit, which fills this, and NextReport, which reads it.
  struct Flight {
    Buffer staging;
    std::unique_ptr<Fence> done;
    int64_t number = 0;
    bool has_transfers = false;
    Clock::time_point arrival;
    std::shared_future<v1::ExpertTraffic> traffic;
    std::vector<int> top_logprobs;  // For each output.
    const SampledToken* outputs = nullptr;
  };

  static internal::StepReport ReportOf(const Flight& flight) {
    internal::StepReport report;
    report.set_number(flight.number);
    report.set_has_transfers(flight.has_transfers);
    if (flight.traffic.valid()) *report.mutable_traffic() = flight.traffic.get();
    for (size_t i = 0; i < flight.top_logprobs.size(); ++i) {
      const SampledToken& sampled = flight.outputs[i];
      const int count = flight.top_logprobs[i];
      internal::OutputToken& output = *report.add_outputs();
      output.set_token(sampled.token);
      output.set_logprob(sampled.logprob);
      output.mutable_top_tokens()->Add(sampled.top_tokens, sampled.top_tokens + count);
      output.mutable_top_logprobs()->Add(sampled.top_logprobs, sampled.top_logprobs + count);
    }
    return report;
  }

  // A device loads its kernels for long prompts now. The CPU has none to load, and would be slow,
  // and so would streaming all experts.
  absl::Status WarmUpPrompts(const v1::Plan& plan) {
    constexpr int kCpuRows = 2;
    constexpr int kCachedRows = 128;
    const int pages = std::min(plan.kv_pages(), plan.step_rows());
    int rows = std::min({plan.step_rows(), plan.context(),
                         backend_->stream() == nullptr ? kCpuRows : pages * kPageTokens});
    if (plan.own_rows() > 0) {
      rows = std::min({rows, plan.own_rows(), plan.exact() ? MostExactRows(plan) : kCachedRows});
    }
    const internal::Step prompt = WarmUpStep(rows);
    internal::Step release;
    release.add_freed_slots(0);
    *release.mutable_freed_pages() = prompt.grants(0).pages();
    for (const internal::Step& step : {prompt, release}) {
      RETURN_IF_ERROR(Submit(step));
      RETURN_IF_ERROR(NextReport().status());
    }
    return absl::OkStatus();
  }

  // Waits until `ready`, and returns the flight that `counter` then points at.
  template <typename Ready>
  absl::StatusOr<Flight*> AwaitFlight(const int64_t& counter, const Ready& ready) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return aborted_ || ready(); });
    if (aborted_) return Aborted();
    return &flights_[counter % kStepsInFlight];
  }

  void Advance(int64_t& counter) {
    {
      const std::lock_guard lock(mutex_);
      ++counter;
    }
    changed_.notify_all();
  }

  // In this order, memory is freed before its back end, and graphs before their communicator.
  std::unique_ptr<Collectives> collectives_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::array<Flight, kStepsInFlight> flights_;

  int rank_;
  StagingLayout staging_layout_;
  StepChecker checker_;
  Clock::time_point last_end_;  // NextReport's.

  std::mutex mutex_;  // Guards the fields below.
  std::condition_variable changed_;
  int64_t submitted_ = 0;
  int64_t reported_ = 0;
  bool aborted_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<StepRunner>> StartRank(const ModelSpec& model, const v1::Plan& plan,
                                                      int rank, std::unique_ptr<Backend> backend,
                                                      std::unique_ptr<Collectives> collectives,
                                                      const LoadProgress& progress,
                                                      const RankSetting& setting) {
  if (rank < 0 || rank >= plan.ranks_size()) {
    return Invalid("there is no rank %d in a plan of %d ranks", rank, plan.ranks_size());
  }
  YOKE_CHECK((collectives != nullptr) == (plan.ranks_size() > 1));
  if (plan.kv_pages() < 1) return Invalid("the plan has %d KV pages", plan.kv_pages());
  RETURN_IF_ERROR(CheckRanges(model, plan.ranks(rank)));
  RETURN_IF_ERROR(CheckCoverage(model, plan));
  ASSIGN_OR_RETURN(const RankLayout layout, LayOutRank(model, plan, rank));
  auto runner =
      std::make_unique<RingRunner>(model, plan, rank, std::move(backend), std::move(collectives));
  RETURN_IF_ERROR(runner->Start(model, plan, layout, progress, setting));
  return runner;
}

}  // namespace yoke
