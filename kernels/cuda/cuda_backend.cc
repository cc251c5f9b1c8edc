#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <map>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "common/base/arithmetic.h"
#include "kernels/cuda/cuda_ops.h"
#include "kernels/cuda/gemm/matrix_loader.h"
#include "kernels/cuda/row_ops.h"
#include "kernels/miss_channel.h"

namespace yoke {
namespace cuda {
namespace {

class EventFence final : public Fence {
 public:
  EventFence(Launcher& launcher, int device) : launcher_(launcher), device_(device) {
    launcher_.Check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "creating an event");
  }
  ~EventFence() override { cudaEventDestroy(event_); }

  void Record() override {
    launcher_.Check(cudaEventRecord(event_, launcher_.stream()), "recording an event");
    launcher_.ForbidOverlap();
  }

  absl::Status Wait() override {
    // A new thread would otherwise open a context on the first GPU.
    launcher_.Check(cudaSetDevice(device_), "selecting the device");
    launcher_.Check(cudaEventSynchronize(event_), "running a step");
    return launcher_.status();
  }

 private:
  Launcher& launcher_;
  int device_;
  cudaEvent_t event_ = nullptr;
};

class CudaCopyStream final : public CopyStream {
 public:
  CudaCopyStream(Launcher& launcher, cudaStream_t side) : launcher_(launcher), side_(side) {
    for (cudaEvent_t* event : {&ready_, &done_}) {
      Check(cudaEventCreateWithFlags(event, cudaEventDisableTiming));
    }
  }
  ~CudaCopyStream() override {
    cudaEventDestroy(ready_);
    cudaEventDestroy(done_);
  }

  void Start(std::span<const Fetch> moves, int64_t bytes) override {
    Check(cudaEventRecord(ready_, launcher_.stream()));
    launcher_.ForbidOverlap();
    Check(cudaStreamWaitEvent(side_, ready_));
    // PCIe idles between two copies, so moves that adjoin become one.
    for (size_t first = 0, end = 0; first < moves.size(); first = end) {
      const auto [from, to] = moves[first];
      int64_t run = bytes;
      while (++end < moves.size() && moves[end].from == from + run && moves[end].to == to + run) {
        run += bytes;
      }
      Check(cudaMemcpyAsync(to, from, run, cudaMemcpyHostToDevice, side_));
    }
    Check(cudaEventRecord(done_, side_));
  }

  void Join() override {
    Check(cudaStreamWaitEvent(launcher_.stream(), done_));
    launcher_.ForbidOverlap();
  }

  void Wait() override { Check(cudaEventSynchronize(done_)); }

 private:
  void Check(cudaError_t result) { launcher_.Check(result, "copying from RAM"); }

  Launcher& launcher_;
  cudaStream_t side_;
  cudaEvent_t ready_ = nullptr;
  cudaEvent_t done_ = nullptr;
};

class CudaUploadStream final : public UploadStream {
 public:
  CudaUploadStream(Launcher& launcher, int device) : launcher_(launcher), device_(device) {
    Check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }
  ~CudaUploadStream() override { cudaStreamDestroy(stream_); }

  void Send(const Fetch& move, int64_t bytes, const SlotUpdate& update,
            SlotUpdate* inbox) override {
    Check(cudaSetDevice(device_));
    Check(cudaMemcpyAsync(move.to, move.from, bytes, cudaMemcpyHostToDevice, stream_));
    Check(cudaMemcpyAsync(inbox, &update, sizeof(update), cudaMemcpyHostToDevice, stream_));
  }

  void Wait() override { Check(cudaStreamSynchronize(stream_)); }

 private:
  void Check(cudaError_t result) { launcher_.Check(result, "uploading an expert"); }

  Launcher& launcher_;
  int device_;
  cudaStream_t stream_ = nullptr;
};

absl::Status LockFailure(int64_t bytes, cudaError_t result) {
  cudaGetLastError();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "cannot page-lock %d MiB of RAM: %s", DivideUp(bytes, kMib), cudaGetErrorString(result)));
}

class CudaBackend final : public CudaOps {
 public:
  CudaBackend(int device, cudaStream_t stream, const DeviceTraits& traits)
      : CudaOps(stream, traits), device_(device), loader_(launcher_) {}

  ~CudaBackend() override {
    for (const auto& [key, graph] : graphs_) cudaGraphExecDestroy(graph);
    if (side_stream_ != nullptr) cudaStreamDestroy(side_stream_);
  }

  absl::StatusOr<Buffer> Allocate(int64_t bytes) override {
    // Kernels copy whole 16-byte pieces, and so may read a little past a matrix.
    bytes = RoundUp(std::max<int64_t>(bytes, 1), kAlignmentBytes);
    void* memory = nullptr;
    if (const cudaError_t result = cudaMalloc(&memory, bytes); result != cudaSuccess) {
      cudaGetLastError();
      size_t free = 0;
      size_t total = 0;
      cudaMemGetInfo(&free, &total);
      return absl::ResourceExhaustedError(
          absl::StrFormat("cannot allocate %d MiB of VRAM with %d MiB free: %s",
                          DivideUp(bytes, kMib), free / kMib, cudaGetErrorString(result)));
    }
    launcher_.Clear(memory, bytes);
    return Buffer(static_cast<std::byte*>(memory), [](std::byte* data) { cudaFree(data); });
  }

  absl::StatusOr<Buffer> AllocateHost(int64_t bytes) override {
    void* memory = nullptr;
    const cudaError_t result = cudaMallocHost(&memory, std::max<int64_t>(bytes, 1));
    if (result != cudaSuccess) return LockFailure(bytes, result);
    return Buffer(static_cast<std::byte*>(memory), [](std::byte* data) { cudaFreeHost(data); });
  }

  absl::StatusOr<Buffer> PageLock(std::byte* memory, int64_t bytes) override {
    cudaError_t result = cudaHostRegister(memory, bytes, cudaHostRegisterMapped);
    if (result != cudaSuccess) return LockFailure(bytes, result);
    void* on_device = nullptr;  // Under WSL2, this is not `memory`.
    result = cudaHostGetDevicePointer(&on_device, memory, 0);
    if (result != cudaSuccess) {
      cudaHostUnregister(memory);
      return LockFailure(bytes, result);
    }
    return Buffer(static_cast<std::byte*>(on_device),
                  [memory](std::byte* /*on_device*/) { cudaHostUnregister(memory); });
  }

  Matrix LoadMatrix(const HostMatrix& source, std::byte* destination) override {
    return loader_.Load(source, destination);
  }

  void CopyIn(const void* host, void* device, int64_t bytes) override {
    launcher_.Copy(host, device, bytes, cudaMemcpyHostToDevice);
  }

  void CopyOut(const void* device, void* host, int64_t bytes) override {
    launcher_.Copy(device, host, bytes, cudaMemcpyDeviceToHost);
  }

  void Copy(const void* from, void* to, int64_t bytes) override {
    launcher_.Copy(from, to, bytes, cudaMemcpyDeviceToDevice);
  }

  void Clear(void* device, int64_t bytes) override { launcher_.Clear(device, bytes); }

  void LaunchGraph(int key, const std::function<void()>& work) override {
    const auto [entry, is_new] = graphs_.try_emplace(key, nullptr);
    if (is_new) entry->second = Capture(work);
    launcher_.Check(cudaGraphLaunch(entry->second, launcher_.stream()), "launching a graph");
    launcher_.ForbidOverlap();
  }

  std::unique_ptr<Fence> MakeFence() override {
    return std::make_unique<EventFence>(launcher_, device_);
  }

  std::unique_ptr<CopyStream> MakeCopyStream() override {
    if (side_stream_ == nullptr) {
      launcher_.Check(cudaStreamCreateWithFlags(&side_stream_, cudaStreamNonBlocking),
                      "creating a stream");
    }
    return std::make_unique<CudaCopyStream>(launcher_, side_stream_);
  }

  std::unique_ptr<UploadStream> MakeUploadStream() override {
    return std::make_unique<CudaUploadStream>(launcher_, device_);
  }

  // What the caller adds to the stream does not follow the rules of PDL.
  void* stream() override {
    launcher_.ForbidOverlap();
    return launcher_.stream();
  }

 private:
  cudaGraphExec_t Capture(const std::function<void()>& work) {
    constexpr const char* kAction = "capturing a graph";
    launcher_.ForbidOverlap();
    launcher_.Check(cudaStreamBeginCapture(launcher_.stream(), cudaStreamCaptureModeRelaxed),
                    kAction);
    work();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    launcher_.Check(cudaStreamEndCapture(launcher_.stream(), &graph), kAction);
    if (graph == nullptr) return nullptr;
    launcher_.Check(cudaGraphInstantiateWithFlags(&executable, graph, 0), kAction);
    cudaGraphDestroy(graph);
    return executable;
  }

  int device_;
  MatrixLoader loader_;
  cudaStream_t side_stream_ = nullptr;
  std::map<int, cudaGraphExec_t> graphs_;
};

absl::StatusOr<int> FindDevice(const std::string& uuid) {
  int count = 0;
  if (const cudaError_t result = cudaGetDeviceCount(&count); result != cudaSuccess) {
    return absl::NotFoundError(absl::StrFormat("CUDA %d finds no usable GPU: %s",
                                               CUDART_VERSION / 1000, cudaGetErrorString(result)));
  }
  const std::string digits = absl::StrReplaceAll(uuid, {{"GPU-", ""}, {"-", ""}});
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties;
    if (cudaGetDeviceProperties(&properties, device) != cudaSuccess) continue;
    const absl::string_view bytes(properties.uuid.bytes, sizeof(properties.uuid.bytes));
    if (uuid.empty() || absl::BytesToHexString(bytes) == digits) return device;
  }
  return absl::NotFoundError(absl::StrFormat("none of CUDA's %d GPUs is %s", count, uuid));
}

// Code for an older architecture keeps to the shared memory of its cards, so that a newer card runs
// the same launch shapes as they would. Without wgmma, Hopper's code is that of an RTX 50.
int SharedBytesOf(const DeviceTraits& code, int card_bytes) {
  if (code.has_wgmma) return card_bytes;
  switch (code.architecture) {
    case 70:
      return std::min(card_bytes, 96 * 1024);
    case 75:
      return std::min(card_bytes, kLeastSharedBytes);
    case 86:
    case 89:
    case 90:
      return std::min(card_bytes, 99 * 1024);
    default:
      return card_bytes;
  }
}

}  // namespace
}  // namespace cuda

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const std::string& uuid) {
  ASSIGN_OR_RETURN(const int device, cuda::FindDevice(uuid));
  cudaDeviceProp card = {};
  cudaStream_t stream = nullptr;
  cudaError_t result = cudaGetDeviceProperties(&card, device);
  if (result == cudaSuccess) result = cudaSetDevice(device);
  if (result == cudaSuccess) result = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  if (result != cudaSuccess) {
    return absl::FailedPreconditionError(
        absl::StrFormat("cannot open the %s: %s", card.name, cudaGetErrorString(result)));
  }
  absl::StatusOr<cuda::DeviceTraits> traits = cuda::TraitsOfRunningCode();
  if (!traits.ok()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "this build cannot run on the %s (%s); build with -DCMAKE_CUDA_ARCHITECTURES=%d%d",
        card.name, traits.status().message(), card.major, card.minor));
  }
  traits->multiprocessors = card.multiProcessorCount;
  traits->shared_bytes =
      cuda::SharedBytesOf(*traits, static_cast<int>(card.sharedMemPerBlockOptin));
  std::unique_ptr<Backend> backend = std::make_unique<cuda::CudaBackend>(device, stream, *traits);
  RETURN_IF_ERROR(backend->Finish());
  return backend;
}

}  // namespace yoke
