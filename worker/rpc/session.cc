#include "worker/rpc/session.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <latch>
#include <numeric>
#include <thread>
#include <utility>

#include "common/base/blocking_queue.h"
#include "common/base/shared_mapping.h"
#include "common/model/draft_head.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/rates.h"
#include "worker/rpc/connection.h"
#include "worker/rpc/coordinator_stream.h"
#include "worker/step_runner.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#include "worker/collectives/nccl/nccl_collectives.h"
#endif

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kBeatWhileLoading{200};
// For a GPU's waiting kernels to see that they are aborted.
constexpr std::chrono::milliseconds kTimeToLetGo{50};

// Four threads: one reads the stream, one computes, one reports and one beats. All but the
// computing one sleep until there is something to do, and may wake on any of the rank's cores, so
// the kernel runs them ahead of compute threads that spin.
class Session {
 public:
  Session(CoordinatorStream& stream, int rank, const Affinity& affinity,
          internal::Assignment assignment)
      : stream_(stream), rank_(rank), affinity_(affinity), assignment_(std::move(assignment)) {}

  [[noreturn]] void Run() {
    for (const std::string& warning : affinity_.warnings) SendWarning(warning);
    std::thread([this] { Beat(); }).detach();
    std::thread([this] { SendFailure(ReportSteps()); }).detach();
    std::thread([this] { SendFailure(RunSteps()); }).detach();
    while (std::optional<internal::Command> command = stream_.Read()) {
      if (command->has_step()) steps_.Push(std::move(*command->mutable_step()));
      if (command->has_rendezvous()) rendezvous_.Push(command->rendezvous());
      if (command->has_loaded()) all_loaded_.count_down();
      if (command->has_abort()) Abort();
    }
    std::_Exit(EXIT_SUCCESS);
  }

 private:
  const v1::Plan& plan() const { return assignment_.plan(); }

  bool on_gpu() const { return plan().ranks(rank_).gpu() >= 0; }

  [[noreturn]] void Abort() {
    if (loaded_.try_wait()) runner_->Abort();
    if (on_gpu()) std::this_thread::sleep_for(kTimeToLetGo);
    std::_Exit(EXIT_FAILURE);
  }

  absl::StatusOr<std::unique_ptr<Backend>> OpenDevice() {
    if (!on_gpu()) return MakeCpuBackend(affinity_.cpus);
#ifdef YOKE_CUDA
    return MakeCudaBackend(plan().ranks(rank_).gpu_uuid());
#else
    return absl::FailedPreconditionError("yoke-worker was built without CUDA");
#endif
  }

  std::vector<internal::Rendezvous> Meet(const std::vector<std::string>& values) {
    internal::WorkerMessage message;
    message.mutable_rendezvous()->set_rank(rank_);
    message.mutable_rendezvous()->mutable_values()->Add(values.begin(), values.end());
    stream_.Write(message);
    std::vector<internal::Rendezvous> all(plan().ranks_size());
    for (internal::Rendezvous& each : all) each = rendezvous_.Pop().value_or(each);
    std::ranges::sort(all, {}, &internal::Rendezvous::rank);
    return all;
  }

  // Runs `more` as a part of the links' test. The coordinator keeps the deadline, since a broken
  // link can hang any of these calls for good.
  absl::Status OpenDeviceAndLinks(const std::function<absl::Status()>& more = absl::OkStatus) {
    ASSIGN_OR_RETURN(backend_, OpenDevice());
    if (plan().ranks_size() == 1) return more();
    internal::WorkerMessage message;
    message.mutable_link_test()->set_passed(false);
#ifdef YOKE_CUDA
    message.mutable_link_test()->set_has_peer_access(on_gpu() && HasPeerAccess());
#endif
    stream_.Write(message);
    ASSIGN_OR_RETURN(fast_path_, ConnectRanks(assignment_, rank_, *backend_,
                                              std::bind_front(&Session::Meet, this), collectives_));
    for (const std::string& warning : fast_path_.warnings) SendWarning(warning);
    RETURN_IF_ERROR(more());
    message.mutable_link_test()->set_passed(true);
    stream_.Write(message);
    return absl::OkStatus();
  }

  absl::Status Measure(v1::Rates& rates) {
    const auto renew_deadline = [this] {
      internal::WorkerMessage message;
      message.mutable_link_test();
      if (plan().ranks_size() > 1) stream_.Write(message);
    };
    return OpenDeviceAndLinks([&]() -> absl::Status {
      ASSIGN_OR_RETURN(rates, MeasureRates({*backend_, collectives_.get(), rank_}, plan(),
                                           affinity_.cpus, renew_deadline));
      if (fast_path_.direct_seconds > 0) {
        rates.mutable_exchanges(0)->set_latency_seconds(fast_path_.usual_seconds);
        rates.mutable_exchanges(0)->set_direct_latency_seconds(fast_path_.direct_seconds);
      }
      return absl::OkStatus();
    });
  }

  void AwaitPeers() {
    internal::WorkerMessage message;
    message.mutable_loaded();
    stream_.Write(message);
    all_loaded_.wait();
  }

  absl::Status Load(internal::Ready& ready) {
    ASSIGN_OR_RETURN(ModelSpec model, OpenModel(assignment_.model_path()));
    if (!plan().draft_head().empty()) RETURN_IF_ERROR(AddDraftHead(model, plan().draft_head()));
    if (!assignment_.mmproj_path().empty()) {
      ASSIGN_OR_RETURN(model.vision, OpenVision(assignment_.mmproj_path(), model));
    }
    RETURN_IF_ERROR(OpenDeviceAndLinks());
    const auto note_progress = [this](int64_t loaded_bytes, int64_t total_bytes) {
      total_bytes_ = total_bytes;
      loaded_bytes_ = loaded_bytes;
    };
    RankSetting setting = {
        .cpus = affinity_.cpus,
        .popularity = {assignment_.popularity().begin(), assignment_.popularity().end()},
        .warn = [this](const std::string& warning) { SendWarning(warning); },
        .await_peers = [this] { AwaitPeers(); }};
    if (assignment_.has_transfer_buffers_fd()) {
      ASSIGN_OR_RETURN(setting.portable_layout, LayOutPortably(model, plan()));
      ASSIGN_OR_RETURN(transfer_buffers_, MapShared(assignment_.transfer_buffers_fd(),
                                                    setting.portable_layout.buffers().bytes()));
      setting.transfer_buffers = transfer_buffers_.get();
    }
    ASSIGN_OR_RETURN(runner_, StartRank(model, plan(), rank_, std::move(backend_),
                                        std::move(collectives_), note_progress, setting));
    for (const HostPools::Pool& pool : runner_->pools().all()) {
      internal::PoolRange& range = *ready.add_pools();
      range.set_name(pool.name);
      range.set_address(reinterpret_cast<uintptr_t>(pool.data));
      range.set_bytes(pool.bytes);
    }
    loaded_.count_down();
    SendHeartbeat();
    return absl::OkStatus();
  }

  absl::Status RunSteps() {
    internal::WorkerMessage message;
    internal::Ready& ready = *message.mutable_ready();
    RETURN_IF_ERROR(assignment_.model_path().empty() ? Measure(*ready.mutable_rates())
                                                     : Load(ready));
    stream_.Write(message);
    while (const std::optional<internal::Step> step = steps_.Pop()) {
      RETURN_IF_ERROR(runner_ ? runner_->Submit(*step) : RehearseStep());
    }
    return absl::InternalError("the queue of steps closed");
  }

  // Without a model, a step lets the coordinator time its control messages. They take several times
  // as long once weights have swept the CPU's caches, so this sweeps them too.
  absl::Status RehearseStep() {
    constexpr size_t kWords = size_t{8} << 20;
    stand_in_weights_.resize(kWords);
    YOKE_CHECK(std::reduce(stand_in_weights_.begin(), stand_in_weights_.end()) == 0);
    internal::WorkerMessage message;
    message.mutable_report();
    if (std::ranges::count(ReportingRanks(plan()), rank_) > 0) stream_.Write(message);
    return absl::OkStatus();
  }

  absl::Status ReportSteps() {
    loaded_.wait();
    const bool reports = std::ranges::count(ReportingRanks(plan()), rank_) > 0;
    while (true) {
      internal::WorkerMessage message;
      ASSIGN_OR_RETURN(*message.mutable_report(), runner_->NextReport());
      if (reports || message.report().has_transfers()) stream_.Write(message);
    }
  }

  [[noreturn]] void Beat() {
    const std::chrono::milliseconds when_ready(assignment_.heartbeat_milliseconds());
    while (true) {
      std::this_thread::sleep_for(loaded_.try_wait() ? when_ready : kBeatWhileLoading);
      SendHeartbeat();
    }
  }

  void SendHeartbeat() {
    internal::WorkerMessage message;
    message.mutable_heartbeat()->set_loaded_bytes(loaded_bytes_);
    message.mutable_heartbeat()->set_total_bytes(total_bytes_);
    if (loaded_.try_wait()) {
      const std::vector<int64_t> uses = runner_->TakeExpertUses();
      message.mutable_heartbeat()->mutable_expert_uses()->Add(uses.begin(), uses.end());
      // The CPU back end accepts a lock, but has no need to make it.
      if (on_gpu()) message.mutable_heartbeat()->set_locked_bytes(runner_->pools().locked_bytes());
    }
    stream_.Write(message);
  }

  void SendWarning(const std::string& warning) {
    internal::WorkerMessage message;
    message.set_warning(warning);
    stream_.Write(message);
  }

  void SendFailure(const absl::Status& failure) {
    internal::WorkerMessage message;
    message.mutable_failure()->set_code(failure.raw_code());
    message.mutable_failure()->set_message(std::string(failure.message()));
    stream_.Write(message);
  }

  CoordinatorStream& stream_;
  const int rank_;
  const Affinity& affinity_;
  const internal::Assignment assignment_;
  BlockingQueue<internal::Step> steps_;
  BlockingQueue<internal::Rendezvous> rendezvous_;
  std::atomic<int64_t> loaded_bytes_ = 0;
  std::atomic<int64_t> total_bytes_ = 0;
  Mapping transfer_buffers_;
  std::vector<uint64_t> stand_in_weights_;
  FastPathReport fast_path_;
  // These two pass to the runner. Unwinding a failed link could block, and hold up the report.
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Collectives> collectives_;
  std::latch all_loaded_{1};  // Opens when every rank has its weights.
  std::latch loaded_{1};
  std::unique_ptr<StepRunner> runner_;  // Set before `loaded_` opens.
};

// A coordinator that is killed before all ranks have connected cannot do this itself.
void RemoveSocketFolder(const std::string& address) {
  const std::filesystem::path socket = address.substr(address.find(':') + 1);
  std::error_code ignored;
  if (std::filesystem::is_socket(socket, ignored) && unlink(socket.c_str()) == 0) {
    rmdir(socket.parent_path().c_str());
  }
}

}  // namespace

void ServeRank(const std::string& address, int rank, const Affinity& affinity) {
  const std::unique_ptr<CoordinatorStream> stream = CoordinatorStream::Open(address, rank);
  std::optional<internal::Command> first = stream->Read();
  if (!first || !first->has_assignment()) {
    RemoveSocketFolder(address);
    std::fprintf(stderr, "yoke-worker: got no assignment from %s\n", address.c_str());
    std::_Exit(EXIT_FAILURE);
  }
  // The stream's end already makes a worker exit, but this reaches one that is stopped too.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Session(*stream, rank, affinity, std::move(*first->mutable_assignment())).Run();
}

}  // namespace yoke
