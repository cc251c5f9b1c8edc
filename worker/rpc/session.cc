#include "worker/rpc/session.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <latch>
#include <thread>
#include <utility>

#include "common/blocking_queue.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/collectives/shared_memory.h"
#include "worker/rpc/coordinator_stream.h"
#include "worker/step_runner.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#include "worker/collectives/nccl/nccl_collectives.h"
#endif

namespace yoke {
namespace {

constexpr std::chrono::milliseconds kBeatWhileLoading{200};
constexpr std::chrono::milliseconds kBeatWhenReady{1000};

struct Device {
  std::unique_ptr<Collectives> collectives;
  std::unique_ptr<Backend> backend;
};

// Four threads: one reads the stream, one computes, one reports and one beats. All but the
// computing one sleep until there is something to do, and may wake on any of the rank's cores, so
// the kernel runs them ahead of compute threads that spin.
class Session {
 public:
  Session(CoordinatorStream& stream, int rank, const Seat& seat, internal::Assignment assignment)
      : stream_(stream), rank_(rank), seat_(seat), assignment_(std::move(assignment)) {}

  [[noreturn]] void Run() {
    for (const std::string& warning : seat_.warnings) {
      internal::WorkerMessage message;
      message.set_warning(warning);
      stream_.Write(message);
    }
    std::thread([this] { Beat(); }).detach();
    std::thread([this] { SendFailure(ReportSteps()); }).detach();
    std::thread([this] { SendFailure(RunSteps()); }).detach();
    while (std::optional<internal::Command> command = stream_.Read()) {
      if (command->has_step()) steps_.Push(std::move(*command->mutable_step()));
      if (command->has_nccl_id()) nccl_ids_.Push(command->nccl_id());
    }
    std::_Exit(EXIT_SUCCESS);
  }

 private:
  const v1::Plan& plan() const { return assignment_.plan(); }

  absl::StatusOr<Device> OpenCpu() {
    Device device;
    ASSIGN_OR_RETURN(device.backend, MakeCpuBackend(seat_.cpus));
    if (plan().ranks_size() == 1) return device;
    ASSIGN_OR_RETURN(device.collectives, MakeSharedMemoryCollectives(assignment_.shared_memory_fd(),
                                                                     rank_, plan().ranks_size()));
    return device;
  }

#ifdef YOKE_CUDA
  absl::StatusOr<std::string> AgreeOnNcclId() {
    if (rank_ != 0) return nccl_ids_.Pop().value_or("");
    ASSIGN_OR_RETURN(std::string id, MakeNcclId());
    internal::WorkerMessage message;
    message.set_nccl_id(id);
    stream_.Write(message);
    return id;
  }

  absl::StatusOr<Device> OpenGpu() {
    Device device;
    ASSIGN_OR_RETURN(device.backend, MakeCudaBackend(plan().ranks(rank_).gpu_uuid()));
    if (plan().ranks_size() == 1) return device;
    ASSIGN_OR_RETURN(const std::string id, AgreeOnNcclId());
    ASSIGN_OR_RETURN(device.collectives,
                     MakeNcclCollectives(id, rank_, plan().ranks_size(), *device.backend));
    return device;
  }
#else
  static absl::StatusOr<Device> OpenGpu() {
    return absl::FailedPreconditionError("yoke-worker was built without CUDA");
  }
#endif

  absl::Status Load() {
    ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(assignment_.model_path()));
    ASSIGN_OR_RETURN(Device device, plan().ranks(rank_).gpu() < 0 ? OpenCpu() : OpenGpu());
    if (device.collectives) {
      RETURN_IF_ERROR(
          CheckCollectives(*device.collectives, *device.backend, rank_, plan().ranks_size()));
    }
    const auto note_progress = [this](int64_t loaded_bytes, int64_t total_bytes) {
      total_bytes_ = total_bytes;
      loaded_bytes_ = loaded_bytes;
    };
    ASSIGN_OR_RETURN(runner_, StartRank(model, plan(), rank_, std::move(device.backend),
                                        std::move(device.collectives), note_progress));
    return absl::OkStatus();
  }

  absl::Status RunSteps() {
    RETURN_IF_ERROR(Load());
    loaded_.count_down();
    SendHeartbeat();
    internal::WorkerMessage message;
    message.mutable_ready();
    stream_.Write(message);
    while (const std::optional<internal::Step> step = steps_.Pop()) {
      RETURN_IF_ERROR(runner_->Submit(*step));
    }
    return absl::InternalError("the queue of steps closed");
  }

  absl::Status ReportSteps() {
    loaded_.wait();
    while (true) {
      internal::WorkerMessage message;
      ASSIGN_OR_RETURN(*message.mutable_report(), runner_->NextReport());
      if (rank_ == 0) stream_.Write(message);
    }
  }

  [[noreturn]] void Beat() {
    while (true) {
      std::this_thread::sleep_for(loaded_.try_wait() ? kBeatWhenReady : kBeatWhileLoading);
      SendHeartbeat();
    }
  }

  void SendHeartbeat() {
    internal::WorkerMessage message;
    message.mutable_heartbeat()->set_loaded_bytes(loaded_bytes_);
    message.mutable_heartbeat()->set_total_bytes(total_bytes_);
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
  const Seat& seat_;
  const internal::Assignment assignment_;
  BlockingQueue<internal::Step> steps_;
  BlockingQueue<std::string> nccl_ids_;
  std::atomic<int64_t> loaded_bytes_ = 0;
  std::atomic<int64_t> total_bytes_ = 0;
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

void ServeRank(const std::string& address, int rank, const Seat& seat) {
  const std::unique_ptr<CoordinatorStream> stream = CoordinatorStream::Open(address, rank);
  std::optional<internal::Command> first = stream->Read();
  if (!first || !first->has_assignment()) {
    RemoveSocketFolder(address);
    std::fprintf(stderr, "yoke-worker: got no assignment from %s\n", address.c_str());
    std::_Exit(EXIT_FAILURE);
  }
  // The stream's end already makes a worker exit, but this reaches one that is stopped too.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Session(*stream, rank, seat, std::move(*first->mutable_assignment())).Run();
}

}  // namespace yoke
