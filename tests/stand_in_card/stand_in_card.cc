#include "tests/stand_in_card/stand_in_card.h"

#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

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
