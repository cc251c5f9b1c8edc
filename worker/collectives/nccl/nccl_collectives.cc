#include "worker/collectives/nccl/nccl_collectives.h"

#include <nccl.h>

#include <array>
#include <cstring>
#include <mutex>
#include <thread>

#include "absl/strings/str_format.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/exchange/packed_all_reduce.h"
#include "worker/collectives/shm_hint.h"

namespace yoke {
namespace {

absl::Status ToStatus(ncclResult_t result, const char* doing) {
  if (result == ncclSuccess) return absl::OkStatus();
  const std::string detail = ncclGetLastError(nullptr);
  return absl::UnavailableError(
      absl::StrFormat("NCCL failed while %s: %s%s%s", doing, ncclGetErrorString(result),
                      detail.empty() ? "" : ": " + detail,
                      result == ncclSystemError ? ShmHint(detail, RoomOfShm()) : ""));
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(ncclComm_t communicator, int rank, int ranks, Backend& backend, Buffer parts)
      : communicator_(communicator),
        rank_(rank),
        ranks_(ranks),
        backend_(backend),
        parts_(std::move(parts)) {}

  // Aborting needs no help from the other ranks, which may be gone.
  ~NcclCollectives() override {
    Abort();
    aborter_.join();
  }

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    Call("exchanging", [&] { return Enqueue(exchange, data, bytes); });
  }

  bool FusedAllReduce(const Exchange& /*exchange*/, float* terms, float* residual,
                      int count) override {
    if (!PacksTerms(ranks_, count)) return false;
    const auto all_gather = [this](int64_t bytes) {
      Call("exchanging", [&] {
        return ncclAllGather(parts_.get() + rank_ * bytes, parts_.get(), bytes, ncclChar,
                             communicator_, Stream());
      });
    };
    cuda::PackedAllReduce(cuda::LauncherOf(backend_), cuda::FusedProblem(terms, residual, count),
                          rank_, ranks_, parts_.get(), all_gather);
    return true;
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    Call("gathering", [&] {
      ncclResult_t result = ncclGroupStart();
      for (int64_t row = 0; row < rows && result == ncclSuccess; ++row) {
        result = GatherRow(to, matrix.data + row * matrix.width, columns);
      }
      const ncclResult_t launched = ncclGroupEnd();
      return result != ncclSuccess ? result : launched;
    });
  }

  bool joins_unlike_devices() const override { return joins_unlike_devices_; }

  // Every rank calls it. A failure shows in status(), since unwinding a broken link could block.
  void CompareDevices() {
    const absl::Status compared = CompareCapabilities();
    const std::lock_guard lock(mutex_);
    failure_.Update(compared);
  }

  absl::Status status() override {
    const std::lock_guard lock(mutex_);
    if (!failure_.ok()) return failure_;
    ncclResult_t background = ncclSuccess;
    const ncclResult_t asked = ncclCommGetAsyncError(communicator_, &background);
    if (background == ncclInProgress) background = ncclSuccess;
    failure_ = ToStatus(asked != ncclSuccess ? asked : background, "exchanging");
    return failure_;
  }

  // ncclCommAbort ends the kernels that wait, but then blocks until the graphs are destroyed.
  void Abort() override {
    const std::lock_guard lock(mutex_);
    if (aborter_.joinable()) return;
    failure_.Update(absl::AbortedError("the exchanges between the ranks were aborted"));
    aborter_ = std::thread([this] {
      const std::lock_guard no_calls(calling_);
      ncclCommAbort(communicator_);
    });
  }

 private:
  // Asked for at each exchange, so that the back end does not overlap its next kernel with NCCL's.
  cudaStream_t Stream() { return static_cast<cudaStream_t>(backend_.stream()); }

  // One all-reduce gives the variance of the compute capabilities, which is zero if all are equal.
  absl::Status CompareCapabilities() {
    int device = 0;
    cudaDeviceProp card = {};
    if (cudaGetDevice(&device) != cudaSuccess ||
        cudaGetDeviceProperties(&card, device) != cudaSuccess) {
      return absl::InternalError("cannot read the GPU's compute capability");
    }
    const auto capability = static_cast<float>(10 * card.major + card.minor);
    std::array sums = {capability, capability * capability};
    ASSIGN_OR_RETURN(const Buffer buffer, backend_.Allocate(sizeof(sums)));
    backend_.CopyIn(sums.data(), buffer.get(), sizeof(sums));
    Run({Exchange::Kind::kAllReduce}, buffer.get(), sizeof(sums));
    backend_.CopyOut(buffer.get(), sums.data(), sizeof(sums));
    RETURN_IF_ERROR(backend_.Finish());
    joins_unlike_devices_ = static_cast<float>(ranks_) * sums[1] != sums[0] * sums[0];
    return absl::OkStatus();
  }

  ncclResult_t Enqueue(const Exchange& exchange, void* data, size_t bytes) {
    const size_t floats = bytes / sizeof(float);
    switch (exchange.kind) {
      case Exchange::Kind::kSend:
        return rank_ == exchange.from
                   ? ncclSend(data, bytes, ncclChar, exchange.to, communicator_, Stream())
                   : ncclRecv(data, bytes, ncclChar, exchange.from, communicator_, Stream());
      case Exchange::Kind::kBroadcast:
        return ncclBroadcast(data, data, bytes, ncclChar, exchange.from, communicator_, Stream());
      case Exchange::Kind::kReduce:
        return ncclReduce(data, data, floats, ncclFloat, ncclSum, exchange.to, communicator_,
                          Stream());
      case Exchange::Kind::kAllReduce:
        return ncclAllReduce(data, data, floats, ncclFloat, ncclSum, communicator_, Stream());
      case Exchange::Kind::kNone:
        break;
    }
    return ncclSuccess;
  }

  ncclResult_t GatherRow(int to, float* row, std::span<const Interval> columns) {
    for (int from = 0; from < std::ssize(columns); ++from) {
      const Exchange send{Exchange::Kind::kSend, from, to};
      if (from == to || columns[from].empty() || !send.involves(rank_)) continue;
      const ncclResult_t result =
          Enqueue(send, row + columns[from].begin, columns[from].size() * sizeof(float));
      if (result != ncclSuccess) return result;
    }
    return ncclSuccess;
  }

  template <typename Calls>
  void Call(const char* doing, const Calls& calls) {
    // Only the aborter can hold the lock, and it may never let go.
    const std::unique_lock calling(calling_, std::try_to_lock);
    if (!calling.owns_lock() || Failed()) return;
    const absl::Status result = ToStatus(calls(), doing);
    const std::lock_guard lock(mutex_);
    failure_.Update(result);
  }

  bool Failed() {
    const std::lock_guard lock(mutex_);
    return !failure_.ok();
  }

  ncclComm_t communicator_;  // Not to be used once `failure_` is set, except to abort it.
  int rank_;
  int ranks_;
  bool joins_unlike_devices_ = false;
  Backend& backend_;    // Gone by the time of the destructor.
  Buffer parts_;        // Of a PackedAllReduce.
  std::mutex calling_;  // Keeps the communicator from being freed during a call.
  std::mutex mutex_;    // Guards the fields below, and is never held for long.
  absl::Status failure_;
  std::thread aborter_;
};

}  // namespace

absl::StatusOr<std::string> MakeNcclId() {
  ncclUniqueId id;
  RETURN_IF_ERROR(ToStatus(ncclGetUniqueId(&id), "opening its meeting point"));
  return std::string(id.internal, sizeof(id.internal));
}

bool HasPeerAccess() {
  int own = 0;
  int count = 0;
  cudaGetDevice(&own);
  cudaGetDeviceCount(&count);
  int has_access = 0;
  for (int other = 0; other < count && has_access == 0; ++other) {
    if (other != own) cudaDeviceCanAccessPeer(&has_access, own, other);
  }
  return has_access != 0;
}

absl::StatusOr<std::unique_ptr<Collectives>> MakeNcclCollectives(const std::string& id, int rank,
                                                                 int ranks, Backend& backend) {
  ncclUniqueId unique_id;
  if (id.size() != sizeof(unique_id.internal)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("an NCCL id has %d bytes, not %d", sizeof(unique_id.internal), id.size()));
  }
  std::memcpy(unique_id.internal, id.data(), id.size());
  ASSIGN_OR_RETURN(
      Buffer parts,
      backend.Allocate(ranks <= kMostPackingRanks ? ranks * cuda::kPackedPartBytes : 0));
  ncclComm_t communicator = nullptr;
  RETURN_IF_ERROR(
      ToStatus(ncclCommInitRank(&communicator, ranks, unique_id, rank), "connecting the ranks"));
  auto collectives =
      std::make_unique<NcclCollectives>(communicator, rank, ranks, backend, std::move(parts));
  collectives->CompareDevices();
  return collectives;
}

}  // namespace yoke
