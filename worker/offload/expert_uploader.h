// A thread that sends experts to the device's staging buffers by DMA while a pass runs. The miss
// server cannot do that itself, since it must not call the back end.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <thread>

#include "kernels/cpu/thread_pool.h"
#include "kernels/miss_channel.h"
#include "worker/offload/host_expert_store.h"
#include "worker/offload/slots.h"

namespace yoke {

class ExpertUploader {
 public:
  // Upload i goes through the i-th of each of these.
  struct Lanes {
    Slots staging;                 // On the device.
    Slots bounce_buffers;          // For experts that are not page-locked. There may be fewer.
    SlotUpdate* outbox = nullptr;  // In page-locked RAM.
    SlotUpdate* inbox = nullptr;   // MissState::inbox.
  };

  // `store` must outlive the uploader.
  ExpertUploader(std::unique_ptr<UploadStream> stream, const HostExpertStore& store,
                 const Lanes& lanes);
  ~ExpertUploader();

  const Lanes& lanes() const { return lanes_; }

  // One thread at a time calls these. The first returns at once. The lane's last upload must have
  // landed, and `update` must fetch from the lane's staging buffer.
  void Send(int lane, int id, const SlotUpdate& update);
  // Blocks until all uploads have landed.
  void Drain();

 private:
  struct Upload {
    int lane = 0;
    int id = 0;
  };

  void Run();
  void Start(const Upload& upload);

  const std::unique_ptr<UploadStream> stream_;
  const HostExpertStore& store_;
  const Lanes lanes_;
  std::array<Upload, kMostUploads> queue_;  // A ring buffer, by the counts below.
  cpu::Signal sent_, started_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace yoke
