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
constexpr int64_t kBuffersPerRank = 3;
constexpr int kMostRanks = 32;

// Tens of microseconds: enough for ranks on their own cores to meet without the kernel, and little
// to lose when the awaited rank needs this core.
constexpr int kSpins = 2000;
// Bounds the delay when an abort falls between a sleeper's last look and its sleep.
constexpr timespec kLongestSleep = {.tv_sec = 0, .tv_nsec = 50'000'000};

// A word that ranks can sleep on.
struct alignas(64) Signal {
  std::atomic<uint32_t> value;
  std::atomic<uint32_t> sleepers;

  void SleepWhile(uint32_t old_value) {
    ++sleepers;
    syscall(SYS_futex, &value, FUTEX_WAIT, old_value, &kLongestSleep);
    --sleepers;
  }

  void WakeAll() {
    if (sleepers != 0) syscall(SYS_futex, &value, FUTEX_WAKE, INT_MAX);
  }
};

// All zeros is the starting state, so no rank has to set it up.
struct Header {
  std::atomic<bool> aborted;
  Signal arrivals;  // At all barriers so far. It wraps around.
  // For each sender, 1 + the rank that its send buffer is for, or 0 while that is empty.
  Signal receivers[kMostRanks];
};
static_assert(sizeof(Header) <= kHeaderBytes);

// Data moves in pieces. For each, the ranks fill their own buffers, pass a barrier, and read the
// others'. Every rank is double-buffered, so a piece needs only that one barrier: nobody can refill
// a buffer before all have passed the barrier that follows their reading it. A send must not hold
// up the other ranks, so it goes through a third buffer of the sender's.
class SharedMemoryCollectives final : public Collectives {
 public:
  static int64_t Bytes(int ranks) { return kHeaderBytes + kBuffersPerRank * kPieceBytes * ranks; }

  SharedMemoryCollectives(void* memory, int rank, int ranks)
      : memory_(static_cast<std::byte*>(memory)),
        header_(*static_cast<Header*>(memory)),
        rank_(rank),
        ranks_(ranks) {}

  ~SharedMemoryCollectives() override {
    Abort();
    munmap(memory_, Bytes(ranks_));
  }

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    for (int64_t first = 0; first < bytes && !failed_; first += kPieceBytes) {
      std::byte* piece = static_cast<std::byte*>(data) + first;
      const int64_t piece_bytes = std::min(kPieceBytes, bytes - first);
      if (exchange.sums()) {
        ReducePiece(exchange, reinterpret_cast<float*>(piece), piece_bytes / kFloatBytes);
      } else if (exchange.kind == Exchange::Kind::kBroadcast) {
        BroadcastPiece(exchange.from, piece, piece_bytes);
      } else {
        SendPiece(exchange, piece, piece_bytes);
      }
    }
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    const int widest = std::ranges::max(columns, {}, &Interval::size).size();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t first = 0; first < widest && !failed_; first += kPieceFloats) {
        GatherPiece(to, matrix.data + row * matrix.width, columns, first);
      }
    }
  }

  absl::Status status() override {
    return failed_ ? absl::AbortedError("an exchange was cut short, because a rank has stopped")
                   : absl::OkStatus();
  }

  void Abort() override {
    header_.aborted = true;
    header_.arrivals.WakeAll();
    for (Signal& receiver : header_.receivers) receiver.WakeAll();
  }

 private:
  void ReducePiece(const Exchange& exchange, float* piece, int64_t floats) {
    std::copy_n(piece, floats, NextBuffer());
    if (!Barrier() || (exchange.kind == Exchange::Kind::kReduce && rank_ != exchange.to)) return;
    if (rank_ != 0) std::copy_n(FilledBuffer(0), floats, piece);
    for (int from = 1; from < ranks_; ++from) {
      const float* term = FilledBuffer(from);
      for (int64_t i = 0; i < floats; ++i) piece[i] += term[i];
    }
  }

  void BroadcastPiece(int from, std::byte* piece, int64_t bytes) {
    if (rank_ == from) std::memcpy(NextBuffer(), piece, bytes);
    if (Barrier() && rank_ != from) std::memcpy(piece, FilledBuffer(from), bytes);
  }

  void SendPiece(const Exchange& send, std::byte* piece, int64_t bytes) {
    Signal& receiver = header_.receivers[send.from];
    float* buffer = SharedBuffer(send.from, kBuffersPerRank - 1);
    const bool sends = rank_ == send.from;
    const uint32_t full = send.to + 1;
    if (!Await(receiver, [&](uint32_t value) { return value == (sends ? 0 : full); })) return;
    if (sends) {
      std::memcpy(buffer, piece, bytes);
    } else {
      std::memcpy(piece, buffer, bytes);
    }
    receiver.value = sends ? full : 0;
    receiver.WakeAll();
  }

  // Gathers one piece of each rank's columns of `row`, from their column `first` on.
  void GatherPiece(int to, float* row, std::span<const Interval> columns, int64_t first) {
    const auto piece_of = [&](int rank) {
      const int64_t begin = std::min<int64_t>(columns[rank].begin + first, columns[rank].end);
      return std::span(row + begin, std::min(kPieceFloats, columns[rank].end - begin));
    };
    if (rank_ != to) std::ranges::copy(piece_of(rank_), NextBuffer());
    if (!Barrier() || rank_ != to) return;
    for (int from = 0; from < ranks_; ++from) {
      const std::span<float> piece = piece_of(from);
      if (from != to) std::copy_n(FilledBuffer(from), piece.size(), piece.begin());
    }
  }

  float* SharedBuffer(int rank, int64_t index_in_rank) const {
    const int64_t index = kBuffersPerRank * rank + index_in_rank;
    return reinterpret_cast<float*>(memory_ + kHeaderBytes + index * kPieceBytes);
  }
  float* NextBuffer() const { return SharedBuffer(rank_, (barriers_ + 1) % 2); }
  const float* FilledBuffer(int from) const { return SharedBuffer(from, barriers_ % 2); }

  // Waits for all ranks. Returns false if that is aborted.
  bool Barrier() {
    if (header_.aborted) return Fail();
    const uint32_t goal = ++barriers_ * ranks_;
    if (++header_.arrivals.value == goal) header_.arrivals.WakeAll();
    return Await(header_.arrivals,
                 [goal](uint32_t arrivals) { return static_cast<int32_t>(arrivals - goal) >= 0; });
  }

  template <typename Condition>
  bool Await(Signal& signal, const Condition& is_met) {
    for (int spins = kSpins;; spins = std::max(spins - 1, 0)) {
      // Read first, so that a rank that leaves after doing its part does not fail the wait.
      const bool aborted = header_.aborted;
      const uint32_t value = signal.value;
      if (is_met(value)) return true;
      if (aborted) return Fail();
      if (spins > 0) {
        _mm_pause();
      } else {
        signal.SleepWhile(value);
      }
    }
  }

  bool Fail() {
    failed_ = true;
    return false;
  }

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
  YOKE_CHECK(0 <= rank && rank < ranks && ranks <= kMostRanks);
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
