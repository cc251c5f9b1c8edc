// Imposes the profile's card on a program, by wrapping CUDA's calls when it is linked.
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/status.h"
#include "tests/profile/cards.h"
#include "tests/profile/memory_model.cuh"
#include "tests/stand_in_card/stand_in_card.h"

extern "C" {
cudaError_t __real_cudaMalloc(void** memory, size_t bytes);
decltype(cudaFree) __real_cudaFree;
decltype(cudaMemcpyAsync) __real_cudaMemcpyAsync;
cudaError_t __real_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value);
}

#define YOKE_CHECK_CUDA(call) YOKE_CHECK((call) == cudaSuccess)

namespace yoke::profile {
namespace {

// Assumed, for every card.
constexpr Ticks kVramLatency = 300 * kTicksPerNanosecond;
constexpr Ticks kPcieLatency = 1000 * kTicksPerNanosecond;

// A shorter copy takes longer to pace than to cross the slowest link.
constexpr size_t kLeastPacedCopyBytes = 32 * 1024;

std::vector<const MemoryModel*>& Symbols() {
  static std::vector<const MemoryModel*> symbols;
  return symbols;
}

double RateFrom(const char* variable, double usual) {
  const char* text = std::getenv(variable);
  const double rate = text != nullptr ? std::atof(text) : usual;
  YOKE_CHECK(rate > 0);
  return rate;
}

// Ends early by about what the events around it take, so that a series of copies fills the bus.
__global__ void OccupyBus(Bus bus, uint64_t lines) {
  constexpr Ticks kHandOver = 10'000 * kTicksPerNanosecond;
  SleepUntil(Reserve(bus, Now(), lines) - kHandOver);
}

__global__ void MarkMultiprocessors(uint8_t* marks) {
  marks[Multiprocessor()] = 1;
  SleepUntil(Now() + 10'000 * kTicksPerNanosecond);
}

// The model's state on the device. It lasts as long as the process, and any thread may use it.
class Memory {
 public:
  static Memory& Get() {
    static auto* memory = new Memory(ImitatedCard());
    return *memory;
  }

  void NoteAllocation(void* memory, size_t bytes) {
    const std::lock_guard lock(mutex_);
    MarkPages(memory, bytes, true);
    if (bytes >= kPageBytes) whole_pages_[memory] = bytes;
  }

  // Host memory may get the same addresses later.
  void NoteRelease(void* memory) {
    const std::lock_guard lock(mutex_);
    if (const auto entry = whole_pages_.extract(memory)) MarkPages(memory, entry.mapped(), false);
  }

  // A kernel waits out the link's time beside the real copy. Its stream is outside the green
  // context, where it finds a free multiprocessor however busy the card's own are.
  cudaError_t Copy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                   cudaStream_t stream) {
    const Timer timer = TimerOf(stream);
    YOKE_CHECK_CUDA(cudaEventRecord(timer.event, stream));
    YOKE_CHECK_CUDA(cudaStreamWaitEvent(timer.stream, timer.event));
    const CardModel& card = model_.cards[std::max(testing::PartOfCard(), 0)];
    OccupyBus<<<1, 1, 0, timer.stream>>>(
        kind == cudaMemcpyHostToDevice ? card.upload : card.download, DivideUp(bytes, kLineBytes));
    YOKE_CHECK_CUDA(cudaEventRecord(timer.event, timer.stream));
    const cudaError_t result = __real_cudaMemcpyAsync(to, from, bytes, kind, stream);
    YOKE_CHECK_CUDA(cudaStreamWaitEvent(stream, timer.event));
    return result;
  }

 private:
  struct Timer {
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
  };

  explicit Memory(const Card& card) {
    YOKE_CHECK_CUDA(cudaStreamCreate(&setup_));
    const auto bus = [&](double gb_per_second, Ticks latency) {
      const double line_ticks = kLineBytes * kTicksPerNanosecond / gb_per_second;
      return Bus{Zeros<Ticks>(1), static_cast<Ticks>(line_ticks + 0.5), latency};
    };
    const auto lines = static_cast<uint32_t>(card.l2_kib * 1024 / kLineBytes);
    is_vram_ = Zeros<bool>(kPages);
    model_ = {.cache_lines = lines, .is_vram = is_vram_};
    for (CardModel& each : model_.cards) {
      each = {bus(card.vram_gb_per_second, kVramLatency),
              bus(card.pcie_gb_per_second, kPcieLatency),
              bus(card.pcie_gb_per_second, kPcieLatency), Zeros<CacheEntry>(lines)};
    }
    if (testing::PartOfCard() >= 0) FindSecondCard();
    for (const MemoryModel* symbol : Symbols()) {
      YOKE_CHECK_CUDA(cudaMemcpyToSymbol(*symbol, &model_, sizeof(model_)));
    }
    // Loading a kernel on first use can wait for one that spins.
    cudaFuncAttributes attributes;
    YOKE_CHECK_CUDA(cudaFuncGetAttributes(&attributes, OccupyBus));
    YOKE_CHECK_CUDA(cudaDeviceSynchronize());
  }

  // Fills the calling thread's part with blocks, which show where they ran.
  void FindSecondCard() {
    constexpr int kBlocks = 32 * kMostMultiprocessors;
    uint8_t* marks = Zeros<uint8_t>(kMostMultiprocessors);
    cudaStream_t part = nullptr;
    YOKE_CHECK_CUDA(cudaStreamCreateWithFlags(&part, cudaStreamNonBlocking));
    YOKE_CHECK_CUDA(cudaDeviceSynchronize());
    MarkMultiprocessors<<<kBlocks, 1, 0, part>>>(marks);
    YOKE_CHECK_CUDA(cudaStreamSynchronize(part));
    YOKE_CHECK_CUDA(cudaMemcpy(model_.card_of_multiprocessor, marks, kMostMultiprocessors,
                               cudaMemcpyDeviceToHost));
    for (uint8_t& card : model_.card_of_multiprocessor) card = card == testing::PartOfCard();
  }

  template <typename T>
  T* Zeros(size_t count) {
    void* memory = nullptr;
    YOKE_CHECK_CUDA(__real_cudaMalloc(&memory, count * sizeof(T)));
    YOKE_CHECK_CUDA(cudaMemsetAsync(memory, 0, count * sizeof(T), setup_));
    return static_cast<T*>(memory);
  }

  void MarkPages(void* memory, size_t bytes, bool is_vram) {
    const auto address = reinterpret_cast<uint64_t>(memory);
    const uint64_t end = DivideUp(address + bytes, kPageBytes);
    for (uint64_t page = address / kPageBytes; page < end;) {
      const uint64_t pages = std::min(end - page, kPages - page % kPages);
      YOKE_CHECK_CUDA(cudaMemsetAsync(is_vram_ + page % kPages, is_vram, pages, setup_));
      page += pages;
    }
    YOKE_CHECK_CUDA(cudaStreamSynchronize(setup_));
  }

  // One for each stream, since it joins that stream's graph captures.
  Timer TimerOf(cudaStream_t stream) {
    const std::lock_guard lock(mutex_);
    Timer& timer = timers_[stream];
    if (timer.stream == nullptr) {
      // cudaStreamCreateWithFlags would give a stream of the green context.
      YOKE_CHECK_CUDA(cudaStreamCreateWithPriority(&timer.stream, cudaStreamNonBlocking, 0));
      YOKE_CHECK_CUDA(cudaEventCreateWithFlags(&timer.event, cudaEventDisableTiming));
    }
    return timer;
  }

  cudaStream_t setup_ = nullptr;
  MemoryModel model_;
  bool* is_vram_;
  std::mutex mutex_;
  std::map<void*, size_t> whole_pages_;  // Guarded by mutex_, as is timers_.
  std::map<cudaStream_t, Timer> timers_;
};

const testing::StandInCard stand_in({.multiprocessors = ImitatedCard().multiprocessors,
                                     .confines_streams = true});

}  // namespace

bool RegisterModel(const MemoryModel* symbol) {
  Symbols().push_back(symbol);
  return true;
}

const Card& ImitatedCard() {
  static const Card card = [] {
    constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};
    const Card* found = std::ranges::find(kCards, kArchitectures[0] / 10, &Card::architecture);
    YOKE_CHECK(found != std::end(kCards));
    Card chosen = *found;
    chosen.vram_gb_per_second = RateFrom("YOKE_PROFILE_VRAM", chosen.vram_gb_per_second);
    chosen.pcie_gb_per_second = RateFrom("YOKE_PROFILE_PCIE", chosen.pcie_gb_per_second);
    return chosen;
  }();
  return card;
}

extern "C" {

cudaError_t __wrap_cudaMalloc(void** memory, size_t bytes) {
  const cudaError_t result = __real_cudaMalloc(memory, bytes);
  if (result == cudaSuccess) Memory::Get().NoteAllocation(*memory, bytes);
  return result;
}

cudaError_t __wrap_cudaFree(void* memory) {
  const cudaError_t result = __real_cudaFree(memory);
  if (result == cudaSuccess) Memory::Get().NoteRelease(memory);
  return result;
}

cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t stream) {
  const bool crosses = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToHost;
  return crosses && bytes >= kLeastPacedCopyBytes
             ? Memory::Get().Copy(to, from, bytes, kind, stream)
             : __real_cudaMemcpyAsync(to, from, bytes, kind, stream);
}

// Every kernel is configured before its first launch. It then gets the card's shared memory for a
// multiprocessor, so that no more of its blocks are resident than on that card.
cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute,
                                        int value) {
  constexpr int kHopperSharedKib = 228;
  const cudaError_t result = __real_cudaFuncSetAttribute(kernel, attribute, value);
  if (result != cudaSuccess) return result;
  return __real_cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                     100 * ImitatedCard().shared_kib / kHopperSharedKib);
}

}  // extern "C"

}  // namespace yoke::profile
