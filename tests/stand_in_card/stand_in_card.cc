#include "tests/stand_in_card/stand_in_card.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/status.h"

namespace yoke::testing {
namespace {

struct State {
  CardDifferences differences;
  std::map<void*, void*> copies;  // By the registered address.
  int moved_ranges = 0;
};

State& TheState() {
  static State state;
  return state;
}

// Of a card whose multiprocessors are divided in two.
struct Part {
  int first_multiprocessors = 0;
  int index = 0;

  auto operator<=>(const Part&) const = default;
};

thread_local std::optional<Part> thread_part;

#if CUDA_VERSION >= 12050
// The programs do not link the driver, so that they start without one.
template <typename Function>
Function* DriverFunction(const char* name) {
  void* found = nullptr;
  YOKE_CHECK(cudaGetDriverEntryPointByVersion(name, &found, 12050, cudaEnableDefault) ==
             cudaSuccess);
  return reinterpret_cast<Function*>(found);
}

#define YOKE_DRIVER(name, ...) \
  YOKE_CHECK(DriverFunction<decltype(name)>(#name)(__VA_ARGS__) == CUDA_SUCCESS)

// A stream of a green context, or null if the card has no more multiprocessors than part 0 anyway.
// The contexts last as long as the process.
cudaStream_t ConfinedStream(const Part& part) {
  static std::mutex mutex;
  static std::map<Part, CUgreenCtx> contexts;
  const std::lock_guard lock(mutex);
  if (!contexts.contains(part)) {
    int device = 0;
    cudaGetDevice(&device);
    CUdevResource all = {};
    YOKE_DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
    if (std::cmp_less_equal(all.sm.smCount, part.first_multiprocessors)) return nullptr;
    CUdevResource parts[2] = {};
    unsigned count = 1;
    YOKE_DRIVER(cuDevSmResourceSplitByCount, &parts[0], &count, &all, &parts[1],
                CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, part.first_multiprocessors);
    CUdevResourceDesc description = nullptr;
    YOKE_DRIVER(cuDevResourceGenerateDesc, &description, &parts[part.index], 1);
    YOKE_DRIVER(cuGreenCtxCreate, &contexts[part], description, device,
                CU_GREEN_CTX_DEFAULT_STREAM);
  }
  cudaStream_t stream = nullptr;
  YOKE_DRIVER(cuGreenCtxStreamCreate, &stream, contexts[part], CU_STREAM_NON_BLOCKING, 0);
  return stream;
}
#else
cudaStream_t ConfinedStream(const Part& /*part*/) { return nullptr; }
#endif

}  // namespace

StandInCard::StandInCard(const CardDifferences& differences) { TheState() = {differences}; }
StandInCard::~StandInCard() { TheState() = {}; }
int StandInCard::moved_ranges() { return TheState().moved_ranges; }

bool UsePartOfCard(int part, int first_multiprocessors) {
  int all = 0;
  cudaDeviceGetAttribute(&all, cudaDevAttrMultiProcessorCount, 0);
  // Multiprocessors come in pairs.
  thread_part = {first_multiprocessors > 0 ? first_multiprocessors : all / 4 * 2, part};
  return CUDA_VERSION >= 12050;
}

int PartOfCard() { return thread_part ? thread_part->index : -1; }

// The indirection lets CUDA 12's header rename `call` first.
#define YOKE_PREFIXED(prefix, call) prefix##call
#define YOKE_REAL(call) YOKE_PREFIXED(__real_, call)
#define YOKE_WRAPPER(call) YOKE_PREFIXED(__wrap_, call)

extern "C" {

decltype(cudaGetDeviceProperties) YOKE_REAL(cudaGetDeviceProperties);
decltype(cudaHostRegister) YOKE_REAL(cudaHostRegister);
decltype(cudaHostGetDevicePointer) YOKE_REAL(cudaHostGetDevicePointer);
decltype(cudaHostUnregister) YOKE_REAL(cudaHostUnregister);
decltype(cudaStreamCreateWithFlags) YOKE_REAL(cudaStreamCreateWithFlags);

cudaError_t YOKE_WRAPPER(cudaStreamCreateWithFlags)(cudaStream_t* stream, unsigned flags) {
  const CardDifferences& differences = TheState().differences;
  const bool is_confined = thread_part || differences.confines_streams;
  *stream = is_confined ? ConfinedStream(thread_part.value_or(Part{differences.multiprocessors}))
                        : nullptr;
  return *stream != nullptr ? cudaSuccess : YOKE_REAL(cudaStreamCreateWithFlags)(stream, flags);
}

cudaError_t YOKE_WRAPPER(cudaGetDeviceProperties)(cudaDeviceProp* card, int device) {
  const cudaError_t result = YOKE_REAL(cudaGetDeviceProperties)(card, device);
  const CardDifferences& differences = TheState().differences;
  if (thread_part) {
    const auto [first, index] = *thread_part;
    card->multiProcessorCount = index == 0 ? first : card->multiProcessorCount - first;
  } else if (differences.multiprocessors > 0) {
    card->multiProcessorCount = differences.multiprocessors;
  }
  if (differences.shared_bytes > 0) card->sharedMemPerBlockOptin = differences.shared_bytes;
  return result;
}

cudaError_t YOKE_WRAPPER(cudaHostRegister)(void* memory, size_t bytes, unsigned flags) {
  State& state = TheState();
  if (!state.differences.moves_registered_memory) {
    return YOKE_REAL(cudaHostRegister)(memory, bytes, flags);
  }
  void*& copy = state.copies[memory];
  const cudaError_t result = cudaMallocHost(&copy, bytes);
  if (result != cudaSuccess) return result;
  std::memcpy(copy, memory, bytes);
  ++state.moved_ranges;
  return cudaSuccess;
}

cudaError_t YOKE_WRAPPER(cudaHostGetDevicePointer)(void** on_device, void* memory, unsigned flags) {
  const std::map<void*, void*>& copies = TheState().copies;
  return YOKE_REAL(cudaHostGetDevicePointer)(
      on_device, copies.contains(memory) ? copies.at(memory) : memory, flags);
}

cudaError_t YOKE_WRAPPER(cudaHostUnregister)(void* memory) {
  const auto entry = TheState().copies.extract(memory);
  return entry.empty() ? YOKE_REAL(cudaHostUnregister)(memory) : cudaFreeHost(entry.mapped());
}

}  // extern "C"

}  // namespace yoke::testing
