#include "coordinator/memory/memory_guard.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "common/base/arithmetic.h"
#include "coordinator/topology/system_files.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Enough for gRPC to start a thread and receive a message of the largest size.
constexpr int64_t kReserveBytes = 32 * kMib;
// How far a thread may grow between two checks.
constexpr int64_t kUncheckedBytes = 2 * kMib;
// After a request of this size, the heap's free pages go back to the kernel.
constexpr int64_t kTrimBytes = 16 * kMib;

thread_local bool is_guarded = false;
// Since the last check. Frees count too, so a stream that only recycles memory is never refused.
thread_local int64_t unchecked_bytes = 0;
thread_local int64_t untrimmed_bytes = 0;

void* Allocate(size_t bytes) {
  if (is_guarded) unchecked_bytes += static_cast<int64_t>(bytes);
  // During unwinding, a second exception would end the process.
  if (is_guarded && unchecked_bytes >= kUncheckedBytes && std::uncaught_exceptions() == 0) {
    const int64_t grown = std::exchange(unchecked_bytes, 0);
    untrimmed_bytes += grown;
    if (!HasSpareMemory(grown)) throw std::bad_alloc();
  }
  void* const block = std::malloc(std::max<size_t>(bytes, 1));
  if (block == nullptr) throw std::bad_alloc();
  if (is_guarded) unchecked_bytes += static_cast<int64_t>(malloc_usable_size(block) - bytes);
  return block;
}

void Free(void* block) {
  if (is_guarded) {
    unchecked_bytes -= std::min(unchecked_bytes, static_cast<int64_t>(malloc_usable_size(block)));
  }
  std::free(block);
}

// The pages are never touched, so this tests only the limits on address space and on commitment.
bool CanMap(int64_t bytes) {
  if (bytes <= 0) return true;
  void* const pages =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages != MAP_FAILED && munmap(pages, bytes) == 0;
}

bool HasChildren(const Json& value) { return value.is_structured() && !value.empty(); }

Json TakeLastChild(Json& value) {
  Json child = std::move(value.back());
  value.is_array() ? value.get_ptr<Json::array_t*>()->pop_back()
                   : value.get_ptr<Json::object_t*>()->pop_back();
  return child;
}

// Frees a tree without recursing or allocating. On the way down, the slot that a child leaves holds
// the way back up.
void Dismantle(Json current) {
  Json parent;
  while (HasChildren(current) || !parent.is_null()) {
    if (!HasChildren(current)) {
      current = std::exchange(parent, nullptr);
      parent = TakeLastChild(current);
    } else if (HasChildren(current.back())) {
      current.back().swap(parent);
      current.swap(parent);
    } else {
      TakeLastChild(current);
    }
  }
}

}  // namespace

void ShareOneHeap() {
  mallopt(M_ARENA_MAX, 1);
  // Fixed thresholds, since glibc would raise them as large blocks are freed, and keep such blocks.
  mallopt(M_MMAP_THRESHOLD, kUncheckedBytes);
  mallopt(M_TRIM_THRESHOLD, 2 * kUncheckedBytes);
}

bool HasSpareMemory(int64_t bytes) {
  if (bytes < kUncheckedBytes) return true;
  const Unguarded unguarded;
  // The trial takes the memory from where the real allocation would: the heap, or else the kernel.
  void* volatile const trial = std::malloc(bytes);
  // Counting the heap's free bytes walks its lists, so that comes second.
  const bool fits =
      trial != nullptr &&
      (CanMap(kReserveBytes) || CanMap(kReserveBytes - static_cast<int64_t>(mallinfo2().fordblks)));
  std::free(trial);
  const std::optional<int64_t> free_ram = ProcessFreeBytes("/");
  return fits && (!free_ram || *free_ram >= bytes + kReserveBytes);
}

MemoryGuard::MemoryGuard() : was_guarded_(std::exchange(is_guarded, true)) {}

MemoryGuard::~MemoryGuard() {
  is_guarded = was_guarded_;
  if (!was_guarded_ && std::exchange(untrimmed_bytes, 0) >= kTrimBytes) malloc_trim(0);
}

Unguarded::Unguarded() : was_guarded_(std::exchange(is_guarded, false)) {}

Unguarded::~Unguarded() { is_guarded = was_guarded_; }

}  // namespace yoke

// The other forms of these operators call them. They are weak, so that a sanitizer's can win.
[[gnu::weak]] void* operator new(size_t bytes) { return yoke::Allocate(bytes); }
[[gnu::weak]] void operator delete(void* block) noexcept { yoke::Free(block); }
[[gnu::weak]] void operator delete(void* block, size_t /*bytes*/) noexcept { yoke::Free(block); }

// The library's own destructor allocates a stack as large as the value, and ends the process if
// that fails. The linker prefers this definition to the template's instances, which are weak.
template <>
void nlohmann::ordered_json::json_value::destroy(value_t type) {
  if (type == value_t::array) {
    for (nlohmann::ordered_json& element : *array) yoke::Dismantle(std::move(element));
    delete array;
  } else if (type == value_t::object) {
    for (auto& member : *object) yoke::Dismantle(std::move(member.second));
    delete object;
  } else if (type == value_t::string) {
    delete string;
  } else if (type == value_t::binary) {
    delete binary;
  }
}
