// The disk tier of the prefix cache: moves nodes between files and the transfer buffers, which the
// ranks share with the coordinator.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "common/base/blocking_queue.h"
#include "common/base/file_descriptor.h"
#include "common/base/shared_mapping.h"
#include "common/model/transfer_buffers.h"
#include "coordinator/prefix_cache/disk/node_folder.h"

namespace yoke {

// A node on its way to or from its file. It owns a transfer buffer until it is destroyed.
struct Transfer {
  enum class State : uint8_t { kExporting, kReading, kRead, kFailed };

  const NodeName name;
  const int page_buffer;  // A checkpoint has the state buffer too.
  std::atomic<State> state;
};

using Transfers = std::vector<std::shared_ptr<Transfer>>;

// Files are read and written on threads of its own, so no call waits for the disk. A file is
// checked before the ranks see any of it. One thread makes all calls, and every Transfer must be
// destroyed before this is.
class DiskCache {
 public:
  // `key` stands for all that the cached values depend on, but for the salt and the tokens.
  static absl::StatusOr<std::unique_ptr<DiskCache>> Start(std::unique_ptr<NodeFolder> folder,
                                                          ContentHash key, TransferBuffers buffers);
  ~DiskCache();

  NodeFolder& folder() const { return *folder_; }
  ContentHash key() const { return key_; }
  // For the ranks to map: the transfer buffers' descriptor.
  int buffers_fd() const { return file_.get(); }
  std::span<std::byte> buffers() const { return {memory_.get(), size_t{1} * buffers_.bytes()}; }

  // `wake` will be called, from any thread, whenever a read or a write has ended.
  void SetWake(std::function<void()> wake);

  // Whether a read or a write has been under way for so long that nothing should wait for the disk.
  bool is_stalled() const;
  int pending_writes() const;

  // Null while there is no free buffer.
  std::shared_ptr<Transfer> StartRead(const NodeName& name);

  // Leaves buffers for reads. Unless the write `is_urgent`, it also spares the disk's flash.
  bool MayWrite(const NodeName& name, bool is_urgent);
  // After MayWrite, gives a buffer for the ranks to fill, or null if the budget has no room.
  std::shared_ptr<Transfer> Reserve(const NodeName& name);
  // Once they have.
  void StartWrite(std::shared_ptr<Transfer> transfer);

  // Has the folder's changes applied to its files soon.
  void Tidy();

 private:
  using Clock = std::chrono::steady_clock;
  using Jobs = BlockingQueue<std::function<void()>>;

  DiskCache(std::unique_ptr<NodeFolder> folder, ContentHash key, TransferBuffers buffers,
            FileDescriptor file, Mapping memory);

  std::span<std::byte> PayloadOf(const NodeName& name, int page_buffer) const;
  std::shared_ptr<Transfer> TakeBuffer(const NodeName& name, Transfer::State state);
  void Release(const Transfer& transfer);
  void Work(Jobs& jobs);

  const std::unique_ptr<NodeFolder> folder_;
  const ContentHash key_;
  const TransferBuffers buffers_;
  const FileDescriptor file_;
  const Mapping memory_;

  // A token bucket for the bytes of checkpoints.
  double allowance_bytes_;
  Clock::time_point allowance_time_ = Clock::now();

  mutable std::mutex mutex_;  // Guards the next five.
  std::vector<int> free_pages_, free_checkpoints_;
  int pending_writes_ = 0;
  std::multiset<Clock::time_point> job_starts_;
  std::function<void()> wake_ = [] {};

  Jobs reads_, writes_;
  std::atomic<bool> is_closing_ = false;
  std::vector<std::jthread> threads_;
};

}  // namespace yoke
