#include "tests/stand_in_card/stand_in_card.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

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

// A stream of a green context, or null if the card has no more multiprocessors anyway. The contexts
// last as long as the process.
cudaStream_t ConfinedStream(unsigned multiprocessors) {
  static std::map<unsigned, CUgreenCtx> contexts;
  CUgreenCtx& context = contexts[multiprocessors];
  if (context == nullptr) {
    int device = 0;
    cudaGetDevice(&device);
    CUdevResource all = {};
    YOKE_DRIVER(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
    if (all.sm.smCount <= multiprocessors) return nullptr;
    CUdevResource part = {};
    unsigned parts = 1;
    YOKE_DRIVER(cuDevSmResourceSplitByCount, &part, &parts, &all, nullptr,
                CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, multiprocessors);
    CUdevResourceDesc description = nullptr;
    YOKE_DRIVER(cuDevResourceGenerateDesc, &description, &part, 1);
    YOKE_DRIVER(cuGreenCtxCreate, &context, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  }
  cudaStream_t stream = nullptr;
  YOKE_DRIVER(cuGreenCtxStreamCreate, &stream, context, CU_STREAM_NON_BLOCKING, 0);
  return stream;
}
#else
cudaStream_t ConfinedStream(unsigned /*multiprocessors*/) { return nullptr; }
#endif

}  // namespace

StandInCard::StandInCard(const CardDifferences& differences) { TheState() = {differences}; }
StandInCard::~StandInCard() { TheState() = {}; }
int StandInCard::moved_ranges() { return TheState().moved_ranges; }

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
  *stream = differences.confines_streams ? ConfinedStream(differences.multiprocessors) : nullptr;
  return *stream != nullptr ? cudaSuccess : YOKE_REAL(cudaStreamCreateWithFlags)(stream, flags);
}

cudaError_t YOKE_WRAPPER(cudaGetDeviceProperties)(cudaDeviceProp* card, int device) {
  const cudaError_t result = YOKE_REAL(cudaGetDeviceProperties)(card, device);
  const CardDifferences& differences = TheState().differences;
  if (differences.multiprocessors > 0) card->multiProcessorCount = differences.multiprocessors;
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
