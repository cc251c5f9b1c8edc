// A device: its memory, its stream of work, and its implementation of the ops.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "common/base/status.h"
#include "kernels/ops.h"

namespace yoke {

// Frees itself, and must not outlive its back end.
using Buffer = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;

// A point in a back end's stream, like a CUDA event.
class Fence {
 public:
  virtual ~Fence() = default;

  // Moves the fence behind all the work queued so far. Called by the thread that queues work.
  virtual void Record() = 0;

  // Blocks until the work before the fence is done, and returns the back end's first failure. Any
  // thread may call it.
  virtual absl::Status Wait() = 0;
};

// Host-to-device copies from page-locked RAM that overlap the compute stream. All of a back end's
// copy streams take their turns in the order of the calls.
class CopyStream {
 public:
  virtual ~CopyStream() = default;

  // Copies `bytes` as they are for each of `moves`, once the work queued so far is done.
  virtual void Start(std::span<const Fetch> moves, int64_t bytes) = 0;

  // Makes the work queued from now on wait for the last Start.
  virtual void Join() = 0;

  // Blocks until the last Start, if there was one, is done with its sources.
  virtual void Wait() = 0;
};

struct SlotUpdate;  // kernels/miss_channel.h

// Host-to-device copies from page-locked RAM that wait for no other work, and that no work waits
// for. Any thread may call it, one at a time. A failure shows at the next Fence::Wait.
class UploadStream {
 public:
  virtual ~UploadStream() = default;

  // Copies `bytes` as they are, and after them `update` to `inbox`, where running ops can see it.
  virtual void Send(const Fetch& move, int64_t bytes, const SlotUpdate& update,
                    SlotUpdate* inbox) = 0;

  // Blocks until all that was sent has landed.
  virtual void Wait() = 0;
};

// Copies and ops run in order in one stream. One thread makes all calls.
class Backend : public Ops {
 public:
  // Allocates the ops' scratch memory. Call it once, before the first op.
  virtual absl::Status Reserve(const OpLimits& limits) = 0;

  // Gives later ops `memory` as their scratch, which is zeroed and has the scratch bytes of
  // `limits`. Null returns them to the memory and the limits of Reserve.
  virtual void UseScratch(std::byte* memory, const OpLimits& limits) = 0;

  // Zeroed memory at a multiple of kAlignmentBytes, or ResourceExhausted with the sizes. `bytes`
  // may be 0.
  virtual absl::StatusOr<Buffer> Allocate(int64_t bytes) = 0;

  // Page-locked host memory, which ops can read and which copies reach without blocking.
  virtual absl::StatusOr<Buffer> AllocateHost(int64_t bytes) = 0;

  // Page-locks (pins) whole pages of the caller's memory, for as long as the result lives. Ops must
  // read them where the result points, which may be another address; copies take the caller's. One
  // copy must not span two such ranges.
  virtual absl::StatusOr<Buffer> PageLock(std::byte* memory, int64_t bytes) = 0;

  // Stores `source` in WeightBytes(type, rows * columns) bytes at `destination`, a multiple of
  // kAlignmentBytes. The source has been read when this returns.
  virtual Matrix LoadMatrix(const HostMatrix& source, std::byte* destination) = 0;

  // Host memory from AllocateHost is in use until a later fence has passed; any other is done with
  // on return, which may wait for the stream.
  virtual void CopyIn(const void* host, void* device, int64_t bytes) = 0;
  virtual void CopyOut(const void* device, void* host, int64_t bytes) = 0;
  virtual void Copy(const void* from, void* to, int64_t bytes) = 0;
  virtual void Clear(void* device, int64_t bytes) = 0;

  // Queues what `work` queues, as a CUDA graph: a back end may call `work` only the first time that
  // it sees `key`, to capture it, and from then on launch the same calls with the same arguments.
  virtual void LaunchGraph(int key, const std::function<void()>& work) = 0;

  // Sends later work to compute stream 0, the usual one, or to stream 1, which overlaps it and has
  // no scratch memory. On a synchronous back end, these two have nothing to do.
  virtual void UseStream(int /*stream*/) {}
  // Makes the other compute stream's later work wait for this one's so far.
  virtual void SignalOtherStream() {}

  virtual std::unique_ptr<Fence> MakeFence() = 0;
  virtual std::unique_ptr<CopyStream> MakeCopyStream() = 0;
  virtual std::unique_ptr<UploadStream> MakeUploadStream() = 0;

  // For libraries such as NCCL: a cudaStream_t, or null on a synchronous back end.
  virtual void* stream() = 0;

  // Blocks until the stream is idle.
  absl::Status Finish() {
    const std::unique_ptr<Fence> fence = MakeFence();
    fence->Record();
    return fence->Wait();
  }
};

}  // namespace yoke
