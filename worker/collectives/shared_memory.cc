#include "worker/collectives/shared_memory.h"

#include <immintrin.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>

#include "absl/strings/str_format.h"

namespace yoke {
namespace {

constexpr int64_t kPieceBytes = int64_t{256} * 1024;
constexpr int64_t kFloatBytes = sizeof(float);
constexpr int64_t kPieceFloats = kPieceBytes / kFloatBytes;
constexpr int64_t kHeaderBytes = 4096;

// Tens of microseconds: enough for ranks on their own cores to meet without the kernel, and little
// to lose when the awaited rank needs this core.
constexpr int kSpins = 2000;
// Bounds the delay when an abort falls between a sleeper's last look and its sleep.
constexpr timespec kLongestSleep = {.tv_sec = 0, .tv_nsec = 50'000'000};

// All zeros is the starting state, so no rank has to set it up.
struct Header {
  std::atomic<uint32_t> arrivals;  // At all barriers so far. It wraps around.
  std::atomic<uint32_t> sleepers;
  std::atomic<bool> aborted;
};

// Data moves in pieces. For each, the ranks fill their own mailboxes, meet at a barrier, and read
// the others'. Every rank has two mailboxes, used in turn, so a piece needs only that one barrier:
// nobody can refill a mailbox before all have passed the barrier that follows their reading it.
class SharedMemoryCollectives final : public Collectives {
 public:
  static int64_t Bytes(int ranks) { return kHeaderBytes + 2 * kPieceBytes * ranks; }

  SharedMemoryCollectives(void* memory, int rank, int ranks)
      : memory_(static_cast<std::byte*>(memory)),
        header_(*static_cast<Header*>(memory)),
        rank_(rank),
        ranks_(ranks) {}

  ~SharedMemoryCollectives() override {
    Abort();
    munmap(memory_, Bytes(ranks_));
  }

  void Sum(float* data, int64_t count) override {
    for (int64_t first = 0; first < count; first += kPieceFloats) {
      const int64_t floats = std::min(kPieceFloats, count - first);
      float* piece = data + first;
      std::copy_n(piece, floats, Outbox());
      if (!Meet()) return;
      if (rank_ != 0) std::copy_n(Inbox(0), floats, piece);
      for (int from = 1; from < ranks_; ++from) {
        const float* term = Inbox(from);
        for (int64_t i = 0; i < floats; ++i) piece[i] += term[i];
      }
    }
  }

  void GatherColumns(int rows, Rows matrix, std::span<const Interval> columns) override {
    int widest = 0;
    for (const Interval part : columns.subspan(1)) widest = std::max(widest, part.size());
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t first = 0; first < widest; first += kPieceFloats) {
        if (!GatherPiece(matrix.data + row * matrix.width, columns, first)) return;
      }
    }
  }

  void Broadcast(void* data, int64_t bytes) override {
    for (int64_t first = 0; first < bytes; first += kPieceBytes) {
      std::byte* piece = static_cast<std::byte*>(data) + first;
      const int64_t piece_bytes = std::min(kPieceBytes, bytes - first);
      if (rank_ == 0) std::memcpy(Outbox(), piece, piece_bytes);
      if (!Meet()) return;
      if (rank_ != 0) std::memcpy(piece, Inbox(0), piece_bytes);
    }
  }

  absl::Status status() override {
    return failed_ ? absl::AbortedError("an exchange was cut short, because a rank has stopped")
                   : absl::OkStatus();
  }

  void Abort() override {
    header_.aborted = true;
    WakeAll();
  }

 private:
  // Gathers one piece of each rank's columns of `row`, from their column `first` on.
  bool GatherPiece(float* row, std::span<const Interval> columns, int64_t first) {
    const auto piece_of = [&](int rank) {
      const int64_t begin = std::min<int64_t>(columns[rank].begin + first, columns[rank].end);
      return std::span(row + begin, std::min(kPieceFloats, columns[rank].end - begin));
    };
    if (rank_ != 0) std::ranges::copy(piece_of(rank_), Outbox());
    if (!Meet()) return false;
    for (int from = 1; rank_ == 0 && from < ranks_; ++from) {
      const std::span<float> piece = piece_of(from);
      std::copy_n(Inbox(from), piece.size(), piece.begin());
    }
    return true;
  }

  float* Mailbox(int rank, uint32_t barrier) const {
    const int64_t index = int64_t{2} * rank + barrier % 2;
    return reinterpret_cast<float*>(memory_ + kHeaderBytes + index * kPieceBytes);
  }
  float* Outbox() const { return Mailbox(rank_, barriers_ + 1); }
  const float* Inbox(int from) const { return Mailbox(from, barriers_); }

  // Waits for all ranks. Returns false, now and from then on, if that is aborted.
  bool Meet() {
    if (failed_ || header_.aborted) return Fail();
    const uint32_t goal = ++barriers_ * ranks_;
    if (++header_.arrivals == goal && header_.sleepers != 0) WakeAll();
    for (int spins = kSpins;; spins = std::max(spins - 1, 0)) {
      // Read first, so that a rank that leaves after this barrier does not fail it.
      const bool aborted = header_.aborted;
      const uint32_t arrivals = header_.arrivals;
      if (static_cast<int32_t>(arrivals - goal) >= 0) return true;
      if (aborted) return Fail();
      if (spins > 0) {
        _mm_pause();
      } else {
        SleepWhile(arrivals);
      }
    }
  }

  bool Fail() {
    failed_ = true;
    return false;
  }

  void SleepWhile(uint32_t arrivals) {
    ++header_.sleepers;
    syscall(SYS_futex, &header_.arrivals, FUTEX_WAIT, arrivals, &kLongestSleep);
    --header_.sleepers;
  }

  void WakeAll() { syscall(SYS_futex, &header_.arrivals, FUTEX_WAKE, INT_MAX); }

  std::byte* memory_;
  Header& header_;
  int rank_;
  int ranks_;
  uint32_t barriers_ = 0;  // That this rank has reached.
  std::atomic<bool> failed_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> MakeSharedMemoryCollectives(int fd, int rank,
                                                                         int ranks) {
  YOKE_CHECK(0 <= rank && rank < ranks);
  const int64_t bytes = SharedMemoryCollectives::Bytes(ranks);
  void* memory = ftruncate(fd, bytes) == 0
                     ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                     : MAP_FAILED;
  if (memory == MAP_FAILED) {
    return absl::FailedPreconditionError(
        absl::StrFormat("cannot share %d bytes of memory between the ranks: %s", bytes,
                        std::generic_category().message(errno)));
  }
  return std::make_unique<SharedMemoryCollectives>(memory, rank, ranks);
}

}  // namespace yoke
