// A model of the imitated card's memory, which kernels consult beside their real loads: a
// direct-mapped L2 cache, and buses that serve requests in turn at a fixed rate.
#pragma once

#include <cstdint>

namespace yoke::profile {

// A time of the GPU's global timer. The high bits are dropped, so it wraps every 208 days.
using Ticks = unsigned long long;
inline constexpr Ticks kTicksPerNanosecond = 1024;

inline constexpr uint64_t kLineBytes = 1024;
// cudaMalloc shares no page of this size with host memory.
inline constexpr uint64_t kPageBytes = 2 << 20;
inline constexpr uint64_t kPages = 1 << 20;

struct Bus {
  Ticks* free_at;
  Ticks line_ticks;
  Ticks latency_ticks;
};

struct CacheEntry {
  unsigned long long line;
  Ticks arrival;
};

struct CardModel {
  Bus vram, upload, download;
  CacheEntry* cache;
};

inline constexpr int kMostMultiprocessors = 256;

// A program that calls UsePartOfCard has two cards, and any other has only the first.
struct MemoryModel {
  CardModel cards[2];
  uint8_t card_of_multiprocessor[kMostMultiprocessors];
  uint32_t cache_lines;
  const bool* is_vram;  // By page, modulo kPages.
};

// Without relocatable device code, each source file has its own copy of a device variable. The host
// fills all that have been registered, before the first kernel.
bool RegisterModel(const MemoryModel* symbol);
static __constant__ MemoryModel model;
[[maybe_unused]] static const bool is_model_registered = RegisterModel(&model);

__device__ __forceinline__ Ticks Now() {
  Ticks nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds * kTicksPerNanosecond;
}

__device__ __forceinline__ uint32_t Multiprocessor() {
  uint32_t index;
  asm("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

// Does not wait for a time that only a wrap of the timer can explain.
__device__ __forceinline__ void SleepUntil(Ticks time) {
  constexpr Ticks kLongest = 10'000'000'000 * kTicksPerNanosecond;
  constexpr unsigned kNapNanoseconds = 32;
  while (time - Now() < kLongest) __nanosleep(kNapNanoseconds);
}

// Queues `lines` that were requested at `now`, and returns when the last of them arrives.
__device__ __forceinline__ Ticks Reserve(const Bus& bus, Ticks now, uint64_t lines) {
  const Ticks duration = lines * bus.line_ticks;
  atomicMax(bus.free_at, now);
  return atomicAdd(bus.free_at, duration) + duration + bus.latency_ticks;
}

// Returns when the line arrives. Lanes that miss together make one reservation, or the atomics on
// the bus would be slower than the bus.
static __device__ __forceinline__ Ticks ReadLine(uint64_t line) {
  const Ticks now = Now();
  const CardModel& card = model.cards[model.card_of_multiprocessor[Multiprocessor()]];
  CacheEntry& entry = card.cache[static_cast<uint32_t>(line) % model.cache_lines];
  const bool is_vram = __ldcg(reinterpret_cast<const char*>(model.is_vram) +
                              line / (kPageBytes / kLineBytes) % kPages) != 0;
  Ticks arrival = __ldcg(&entry.arrival);
  if (atomicExch(&entry.line, line) == line && is_vram) return arrival;

  const unsigned lanes = __match_any_sync(__activemask(), static_cast<int>(is_vram));
  const int leader = __ffs(lanes) - 1;
  if (threadIdx.x % warpSize == leader) {
    arrival = Reserve(is_vram ? card.vram : card.upload, now, __popc(lanes));
  }
  arrival = __shfl_sync(lanes, arrival, leader);
  entry.arrival = arrival;
  return arrival;
}

}  // namespace yoke::profile
