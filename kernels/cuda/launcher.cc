#include "kernels/cuda/launcher.h"

#include "absl/strings/str_cat.h"
#include "common/base/arithmetic.h"

namespace yoke::cuda {

Launcher::Launcher(cudaStream_t stream, const DeviceTraits& traits)
    : streams_{{stream}}, traits_(traits) {
  Check(cudaStreamCreateWithFlags(&streams_[1].handle, cudaStreamNonBlocking), "creating a stream");
  Check(cudaEventCreateWithFlags(&reached_, cudaEventDisableTiming), "creating an event");
}

Launcher::~Launcher() {
  cudaEventDestroy(reached_);
  for (const Stream& each : streams_) cudaStreamDestroy(each.handle);
}

void Launcher::SignalOther() {
  Check(cudaEventRecord(reached_, stream()), "recording an event");
  Check(cudaStreamWaitEvent(streams_[1 - index_].handle, reached_), "waiting for an event");
  for (Stream& each : streams_) each.may_overlap = false;
}

void Launcher::Check(cudaError_t result, const char* action) {
  if (result == cudaSuccess) return;
  const std::lock_guard lock(mutex_);
  status_.Update(absl::InternalError(
      absl::StrCat("the GPU failed while ", action, ": ", cudaGetErrorString(result))));
}

absl::Status Launcher::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

void Launcher::Copy(const void* from, void* to, int64_t bytes, cudaMemcpyKind kind) {
  if (bytes > 0) Check(cudaMemcpyAsync(to, from, bytes, kind, stream()), "copying");
  ForbidOverlap();
}

void Launcher::Clear(void* device, int64_t bytes) {
  if (bytes > 0) Check(cudaMemsetAsync(device, 0, bytes, stream()), "clearing memory");
  ForbidOverlap();
}

void Launcher::Configure(const void* kernel, Cache cache) {
  constexpr int kSharedAlignmentBytes = 1024;  // Of the dynamic part, after the static one.
  cudaFuncAttributes attributes;
  Check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  Check(cudaFuncSetAttribute(
            kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
            traits_.shared_bytes -
                RoundUp(static_cast<int>(attributes.sharedSizeBytes), kSharedAlignmentBytes)),
        "configuring a kernel");
  if (cache == Cache::kLargest) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "configuring a kernel");
}

void Launcher::Launch(const void* kernel, const Grid& grid, void* args) {
  if (configured_.insert(kernel).second) Configure(kernel, grid.cache);
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {
      .gridDim = grid.blocks,
      .blockDim = dim3(grid.threads),
      .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
      .stream = stream(),
      .attrs = &overlap,
      .numAttrs = streams_[index_].may_overlap ? 1U : 0U,
  };
  Check(cudaLaunchKernelExC(&config, kernel, &args),
        grid.shared_bytes > traits_.shared_bytes
            ? "launching a kernel that needs more shared memory than this card has"
            : "launching a kernel");
  streams_[index_].may_overlap = traits_.overlaps_kernels();
}

}  // namespace yoke::cuda
