#include "tests/worker/card_pair/card_pair.h"

#include <sys/mman.h>

#include <array>
#include <barrier>
#include <future>

#include "common/base/file_descriptor.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/exchange/packed_all_reduce.h"
#include "tests/stand_in_card/stand_in_card.h"
#include "worker/collectives/direct/direct_link.h"

namespace yoke::testing {
namespace {

constexpr int kRanks = 2;

// NCCL refuses two ranks on one GPU of one process. So a prompt's packed terms take a copy to
// `relay` and a copy from there, one after the other, with a direct exchange as the barrier
// between.
class LinkWithRelay final : public Collectives {
 public:
  static constexpr int64_t kRelayBytes = int64_t{2} * kRanks * cuda::kPackedPartBytes;

  LinkWithRelay(std::unique_ptr<Collectives> direct, Backend& backend, int rank, std::byte* relay,
                bool is_in_vram)
      : direct_(std::move(direct)),
        backend_(backend),
        rank_(rank),
        relay_(relay),
        is_in_vram_(is_in_vram),
        parts_(backend.Allocate(kRanks * cuda::kPackedPartBytes).value()),
        word_(backend.Allocate(sizeof(float)).value()) {}

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    direct_->Run(exchange, data, bytes);
  }

  bool FusedAllReduce(const Exchange& exchange, float* terms, float* residual, int count) override {
    if (!PacksTerms(kRanks, count))
      return direct_->FusedAllReduce(exchange, terms, residual, count);
    cuda::PackedAllReduce(cuda::LauncherOf(backend_), cuda::FusedProblem(terms, residual, count),
                          rank_, kRanks, parts_.get(), [this](int64_t bytes) { AllGather(bytes); });
    return true;
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    direct_->GatherColumns(to, rows, matrix, columns);
  }

  absl::Status status() override { return direct_->status(); }
  void Abort() override { direct_->Abort(); }

 private:
  void AllGather(int64_t bytes) {
    std::byte* slots = relay_ + (++rounds_ % 2) * kRelayBytes / 2;
    const int64_t own = rank_ * bytes;
    const int64_t other = bytes - own;
    std::invoke(is_in_vram_ ? &Backend::Copy : &Backend::CopyOut, backend_, parts_.get() + own,
                slots + own, bytes);
    direct_->Run({Exchange::Kind::kAllReduce}, word_.get(), sizeof(float));
    std::invoke(is_in_vram_ ? &Backend::Copy : &Backend::CopyIn, backend_, slots + other,
                parts_.get() + other, bytes);
  }

  const std::unique_ptr<Collectives> direct_;
  Backend& backend_;
  const int rank_;
  std::byte* const relay_;
  const bool is_in_vram_;
  const Buffer parts_, word_;
  int rounds_ = 0;
};

// A single rank runs the same kernels, and they wait for nothing.
absl::Status LoadKernels(Backend& backend) {
  ASSIGN_OR_RETURN(const Buffer zeros, backend.Allocate(2 * kAlignmentBytes));
  cuda::PackedAllReduce(cuda::LauncherOf(backend),
                        cuda::FusedProblem(reinterpret_cast<float*>(zeros.get()), nullptr, 8), 0, 1,
                        zeros.get() + kAlignmentBytes, [](int64_t /*bytes*/) {});
  ASSIGN_OR_RETURN(Buffer inbox, backend.Allocate(cuda::InboxBytes(1)));
  ASSIGN_OR_RETURN(const auto link,
                   MakeDirectLink({std::move(inbox)}, 0, 1, backend, std::chrono::seconds(1)));
  return CheckDirectLink(*link, backend, 0, 1);
}

// Within one process, memory needs no IPC handle.
Buffer Borrow(const Buffer& buffer) {
  return {buffer.get(), [](std::byte* /*data*/) {}};
}

class CardPair {
 public:
  explicit CardPair(const PairOptions& options) : options_(options) {}

  absl::Status RunRank(int rank, const std::function<absl::Status(PairRank&)>& body) {
    PairRank own = {.rank = rank, .meet = [this] { barrier_.arrive_and_wait(); }};
    absl::Status status = Connect(own);
    if (status.ok()) status = body(own);
    barrier_.arrive_and_drop();
    return status;
  }

 private:
  absl::Status Connect(PairRank& own) {
    if (!UsePartOfCard(own.rank, options_.first_multiprocessors)) {
      return absl::NotFoundError("dividing a GPU takes CUDA 12.5");
    }
    ASSIGN_OR_RETURN(own.backend, MakeCudaBackend(""));
    ASSIGN_OR_RETURN(inboxes_[own.rank], own.backend->Allocate(cuda::InboxBytes(kRanks)));
    if (own.rank == 0) {
      ASSIGN_OR_RETURN(relay_, options_.has_peer_access
                                   ? own.backend->Allocate(LinkWithRelay::kRelayBytes)
                                   : own.backend->AllocateHost(LinkWithRelay::kRelayBytes));
    }
    RETURN_IF_ERROR(LoadKernels(*own.backend));
    own.meet();
    DirectRoute route = {Borrow(inboxes_[own.rank])};
    if (options_.has_peer_access) {
      route.outboxes.push_back(Borrow(inboxes_[1 - own.rank]));
    } else {
      ASSIGN_OR_RETURN(route, RouteThroughRam(shared_.get(), kRanks, *own.backend));
    }
    ASSIGN_OR_RETURN(own.link, MakeDirectLink(std::move(route), own.rank, kRanks, *own.backend,
                                              options_.timeout));
    own.link = std::make_unique<LinkWithRelay>(std::move(own.link), *own.backend, own.rank,
                                               relay_.get(), options_.has_peer_access);
    own.meet();
    return absl::OkStatus();
  }

  const PairOptions& options_;
  const FileDescriptor shared_{memfd_create("ranks", MFD_CLOEXEC)};
  std::array<Buffer, kRanks> inboxes_;
  Buffer relay_;
  std::barrier<> barrier_{kRanks};
};

}  // namespace

absl::Status OnCardPair(const PairOptions& options,
                        const std::function<absl::Status(PairRank&)>& body) {
  CardPair pair(options);
  std::array<std::future<absl::Status>, kRanks> results;
  for (int rank = 0; rank < kRanks; ++rank) {
    results[rank] = std::async(std::launch::async, [&, rank] { return pair.RunRank(rank, body); });
  }
  absl::Status status;
  for (std::future<absl::Status>& result : results) status.Update(result.get());
  return status;
}

}  // namespace yoke::testing
