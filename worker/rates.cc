#include "worker/rates.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <latch>
#include <numeric>
#include <thread>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "common/model/host_ranks.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/collectives/stopwatch.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/probes.h"
#endif

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;
using Kind = Exchange::Kind;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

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

// What `exchanges` take one after the other, on this rank. All ranks call it.
absl::StatusOr<double> TimeExchanges(const RankContext& context, Stopwatch& stopwatch,
                                     const std::vector<Exchange>& exchanges, int64_t bytes) {
  ASSIGN_OR_RETURN(const Buffer zeros, context.backend.Allocate(bytes));
  return stopwatch.Time([&] {
    if (exchanges.empty()) context.backend.Clear(zeros.get(), sizeof(float));  // No empty graph.
    for (const Exchange& exchange : exchanges) {
      context.collectives->Run(exchange, zeros.get(), bytes);
    }
  });
}

// Sets the latency and the bandwidth of one of `exchanges`, which must be alike, if there are any.
absl::Status MeasureLink(const RankContext& context, Stopwatch& stopwatch,
                         const std::vector<Exchange>& exchanges, int64_t few_bytes,
                         int64_t chunk_bytes, auto& rates) {
  ASSIGN_OR_RETURN(const double few_seconds,
                   TimeExchanges(context, stopwatch, exchanges, few_bytes));
  ASSIGN_OR_RETURN(const double chunk_seconds,
                   TimeExchanges(context, stopwatch, exchanges, chunk_bytes));
  if (exchanges.empty()) return absl::OkStatus();
  const auto count = static_cast<double>(exchanges.size());
  rates.set_latency_seconds(few_seconds / count);
  // Where ranks take turns on a device, noise can exceed the difference.
  rates.set_bytes_per_second(count * static_cast<double>(chunk_bytes) /
                             std::max(chunk_seconds - few_seconds, chunk_seconds / 8));
  return absl::OkStatus();
}

// Each host times the all-reduce among its own ranks.
absl::Status MeasureAllReduce(const RankContext& context, Stopwatch& stopwatch,
                              const v1::Plan& plan, v1::ExchangeRates& rates) {
  const Interval host = RanksOfHost(plan, plan.ranks(context.rank).host());
  for (int rank = host.begin; rank < host.end; ++rank) rates.add_gpus(plan.ranks(rank).gpu());
  std::vector<Exchange> exchanges;
  if (host.size() > 1) exchanges = {{.kind = Kind::kAllReduce, .sources = host, .targets = host}};
  return MeasureLink(context, stopwatch, exchanges, kRowBytes, 4 * kMib, rates);
}

// A ping-pong on each link that a pipeline uses: from each host to the next, and back to the first.
absl::Status MeasureNetwork(const RankContext& context, Stopwatch& stopwatch, const v1::Plan& plan,
                            v1::Rates& rates) {
  constexpr int64_t kTokenBytes = 64;
  constexpr int64_t kChunkBytes = kMib;  // Even 10 Mbit/s must meet the link test's deadline.
  const int hosts = CountHosts(plan);
  for (int host = 0; host < (hosts > 2 ? hosts : hosts - 1); ++host) {
    v1::NetworkRates link;
    link.set_first_host(std::min(host, (host + 1) % hosts));
    link.set_second_host(std::max(host, (host + 1) % hosts));
    const Exchange ping = {Kind::kSend, RanksOfHost(plan, link.first_host()).begin,
                           RanksOfHost(plan, link.second_host()).begin};
    std::vector<Exchange> exchanges;
    if (ping.involves(context.rank)) exchanges = {ping, {Kind::kSend, ping.to, ping.from}};
    RETURN_IF_ERROR(MeasureLink(context, stopwatch, exchanges, kTokenBytes, kChunkBytes, link));
    if (context.rank == ping.from) *rates.add_network() = link;
  }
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
                                       const std::vector<int>& cpus,
                                       const std::function<void()>& on_progress) {
  const v1::RankPlan& own = plan.ranks(context.rank);
  ASSIGN_OR_RETURN(Buffer word, context.backend.Allocate(sizeof(float)));
  Stopwatch stopwatch(context.backend, context.collectives, plan.ranks_size(), std::move(word));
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
    on_progress();
    RETURN_IF_ERROR(MeasureAllReduce(context, stopwatch, plan, sums));
    on_progress();
    RETURN_IF_ERROR(MeasureNetwork(context, stopwatch, plan, rates));
#ifdef YOKE_CUDA
    if (own.gpu() >= 0) RETURN_IF_ERROR(MeasureFreeVram(stopwatch, own.gpu(), sums));
#endif
  }
  on_progress();
  ASSIGN_OR_RETURN(const double ram_bytes_per_second, RamBytesPerSecond(cpus, stopwatch));
  v1::NodeRates& node = *rates.add_nodes();
  node.set_node(own.numa_node());
  node.set_ram_bytes_per_second(ram_bytes_per_second);
  return rates;
}

}  // namespace yoke
