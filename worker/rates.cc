#include "worker/rates.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <latch>
#include <limits>
#include <numeric>
#include <thread>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "kernels/cpu/cpu_backend.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/probes.h"
#endif

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;
using Work = std::function<void()>;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Times work on all ranks at once. They repeat it equally often, so it may hold exchanges.
class Stopwatch {
 public:
  Stopwatch(const RankContext& context, int ranks, Buffer word)
      : context_(context), ranks_(ranks), word_(std::move(word)) {}

  // What `work` takes as one of many in a graph.
  absl::StatusOr<double> Time(const Work& work) {
    constexpr double kLongEnoughSeconds = 0.005;
    constexpr int kMostRepeats = 256;
    work();  // Kernels load and NCCL connects on first use, which must not fall within a capture.
    for (int repeats = 1;; repeats *= 4) {
      ASSIGN_OR_RETURN(const double seconds, TimeGraph([&] {
                         for (int i = 0; i < repeats; ++i) work();
                       }));
      ASSIGN_OR_RETURN(const double mean_seconds, MeanOverRanks(seconds));
      if (mean_seconds >= kLongEnoughSeconds || repeats == kMostRepeats) return seconds / repeats;
    }
  }

  // Also lines the ranks up.
  absl::StatusOr<double> MeanOverRanks(double value) {
    auto term = static_cast<float>(value / ranks_);
    context_.backend.CopyIn(&term, word_.get(), sizeof(term));
    if (ranks_ > 1)
      context_.collectives->Run({Exchange::Kind::kAllReduce}, word_.get(), sizeof(term));
    context_.backend.CopyOut(word_.get(), &term, sizeof(term));
    RETURN_IF_ERROR(context_.backend.Finish());
    if (ranks_ > 1) RETURN_IF_ERROR(context_.collectives->status());
    return term;
  }

 private:
  // The best of a few runs, of which the first also captures.
  absl::StatusOr<double> TimeGraph(const Work& work) {
    constexpr int kRuns = 3;
    double best_seconds = std::numeric_limits<double>::max();
    ++graphs_;
    for (int run = 0; run < kRuns; ++run) {
      const Clock::time_point start = Clock::now();
      context_.backend.LaunchGraph(graphs_, work);
      RETURN_IF_ERROR(context_.backend.Finish());
      best_seconds = std::min(best_seconds, SecondsSince(start));
    }
    return best_seconds;
  }

  RankContext context_;
  int ranks_;
  Buffer word_;
  int graphs_ = 0;
};

#ifdef YOKE_CUDA
absl::Status MeasureGpu(Backend& backend, Stopwatch& stopwatch, const v1::RankPlan& rank,
                        v1::GpuRates& rates) {
  constexpr int64_t kHostBytes = 32 * kMib;
  // Several times any card's cache, unless the card or a small budget has no room for that.
  int64_t bytes = 1024 * kMib;
  const int64_t budget_bytes = rank.memory().total_bytes() - rank.memory().runtime_bytes();
  while (rank.has_tiers() && bytes > std::max(budget_bytes, kHostBytes)) bytes /= 2;
  absl::StatusOr<Buffer> vram = backend.Allocate(bytes);
  while (!vram.ok() && bytes > kHostBytes) vram = backend.Allocate(bytes /= 2);
  RETURN_IF_ERROR(vram.status());
  ASSIGN_OR_RETURN(const Buffer host, backend.AllocateHost(kHostBytes));

  ASSIGN_OR_RETURN(const double read_seconds,
                   stopwatch.Time([&] { cuda::ReadZeros(backend, vram->get(), bytes); }));
  ASSIGN_OR_RETURN(const double kernel_seconds, stopwatch.Time([&] { cuda::DoNothing(backend); }));
  ASSIGN_OR_RETURN(const double copy_seconds,
                   stopwatch.Time([&] { backend.CopyIn(host.get(), vram->get(), kHostBytes); }));
  rates.set_vram_bytes_per_second(static_cast<double>(bytes) / read_seconds);
  rates.set_kernel_seconds(kernel_seconds);
  rates.set_pcie_bytes_per_second(kHostBytes / copy_seconds);
  return absl::OkStatus();
}

// Ranks may share a card, so all hold still meanwhile.
absl::Status MeasureFreeVram(Stopwatch& stopwatch, int gpu, v1::ExchangeRates& rates) {
  RETURN_IF_ERROR(stopwatch.MeanOverRanks(0).status());
  if (const int64_t bytes = cuda::FreeVramBytes(); bytes > 0) {
    (*rates.mutable_free_vram_bytes())[gpu] = bytes;
  }
  return stopwatch.MeanOverRanks(0).status();
}
#endif

absl::Status MeasureSums(const RankContext& context, Stopwatch& stopwatch,
                         v1::ExchangeRates& rates) {
  constexpr int64_t kRowBytes = 8192;
  constexpr int64_t kChunkBytes = 4 * kMib;
  ASSIGN_OR_RETURN(const Buffer zeros, context.backend.Allocate(kChunkBytes));
  const auto time_sum = [&](int64_t bytes) {
    return stopwatch.Time(
        [&] { context.collectives->Run({Exchange::Kind::kAllReduce}, zeros.get(), bytes); });
  };
  ASSIGN_OR_RETURN(const double row_seconds, time_sum(kRowBytes));
  ASSIGN_OR_RETURN(const double chunk_seconds, time_sum(kChunkBytes));
  rates.set_latency_seconds(row_seconds);
  // Where ranks take turns on a device, noise can exceed the difference.
  rates.set_bytes_per_second(kChunkBytes /
                             std::max(chunk_seconds - row_seconds, chunk_seconds / 8));
  return absl::OkStatus();
}

// Reads `words` round and round until `stop`, and returns the number of bytes.
int64_t ReadUntil(std::span<const uint64_t> words, const std::atomic<bool>& stop) {
  constexpr int64_t kPieceWords = kMib / sizeof(uint64_t);
  int64_t words_read = 0;
  do {
    const auto piece = words.subspan(words_read % std::ssize(words), kPieceWords);
    YOKE_CHECK(std::reduce(piece.begin(), piece.end()) == 0);
    words_read += kPieceWords;
  } while (!stop);
  return words_read * int64_t{sizeof(uint64_t)};
}

absl::StatusOr<double> RamBytesPerSecond(const std::vector<int>& cpus, Stopwatch& stopwatch) {
  constexpr std::chrono::milliseconds kTime{50};
  // Well beyond a core's part of the caches.
  const int64_t thread_bytes = std::clamp<int64_t>(512 / std::ssize(cpus), 16, 64) * kMib;
  ASSIGN_OR_RETURN(const std::unique_ptr<Backend> ram, MakeCpuBackend({-1}));
  ASSIGN_OR_RETURN(const Buffer memory, ram->Allocate(thread_bytes * std::ssize(cpus)));

  std::latch touched(std::ssize(cpus));
  std::latch go(1);
  std::atomic<bool> stop = false;
  std::atomic<int64_t> bytes = 0;
  std::vector<std::jthread> threads(cpus.size());
  for (int i = 0; i < std::ssize(cpus); ++i) {
    threads[i] = std::jthread([&, i] {
      if (cpus[i] >= 0) SetAllowedCpus({cpus[i]}).IgnoreError();
      // Pages that were never written would all be the kernel's one page of zeros.
      const void* own = std::memset(memory.get() + i * thread_bytes, 0, thread_bytes);
      touched.count_down();
      go.wait();
      bytes +=
          ReadUntil({static_cast<const uint64_t*>(own), thread_bytes / sizeof(uint64_t)}, stop);
    });
  }
  touched.wait();
  const absl::Status lined_up = stopwatch.MeanOverRanks(0).status();
  const Clock::time_point start = Clock::now();
  go.count_down();
  std::this_thread::sleep_for(kTime);
  stop = true;
  threads.clear();
  RETURN_IF_ERROR(lined_up);
  return static_cast<double>(bytes) / SecondsSince(start);
}

}  // namespace

absl::StatusOr<v1::Rates> MeasureRates(const RankContext& context, const v1::Plan& plan,
                                       const std::vector<int>& cpus) {
  const v1::RankPlan& own = plan.ranks(context.rank);
  ASSIGN_OR_RETURN(Buffer word, context.backend.Allocate(sizeof(float)));
  Stopwatch stopwatch(context, plan.ranks_size(), std::move(word));
  v1::Rates rates;
#ifdef YOKE_CUDA
  if (own.gpu() >= 0) {
    v1::GpuRates& gpu = *rates.add_gpus();
    gpu.set_gpu(own.gpu());
    RETURN_IF_ERROR(MeasureGpu(context.backend, stopwatch, own, gpu));
  }
#endif
  if (plan.ranks_size() > 1) {
    v1::ExchangeRates& sums = *rates.add_exchanges();
    for (const v1::RankPlan& rank : plan.ranks()) sums.add_gpus(rank.gpu());
    RETURN_IF_ERROR(MeasureSums(context, stopwatch, sums));
#ifdef YOKE_CUDA
    if (own.gpu() >= 0) RETURN_IF_ERROR(MeasureFreeVram(stopwatch, own.gpu(), sums));
#endif
  }
  ASSIGN_OR_RETURN(const double ram_bytes_per_second, RamBytesPerSecond(cpus, stopwatch));
  v1::NodeRates& node = *rates.add_nodes();
  node.set_node(own.numa_node());
  node.set_ram_bytes_per_second(ram_bytes_per_second);
  return rates;
}

}  // namespace yoke
