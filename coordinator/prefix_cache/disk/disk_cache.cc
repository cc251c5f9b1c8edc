#include "coordinator/prefix_cache/disk/disk_cache.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "common/base/arithmetic.h"
#include "coordinator/prefix_cache/free_list.h"

namespace yoke {
namespace {

// An NVMe disk needs several reads in flight, and one core copies and hashes only a few GB/s.
constexpr int kReaders = 8;

constexpr std::chrono::seconds kStallTime{30};

// An agent's every turn leaves a few checkpoints, of 120 MB each for a large model, which would
// wear an SSD out within a few years. This rate is 90 GB a day.
constexpr double kCheckpointBytesPerSecond = kMib;
constexpr double kCheckpointBurstBytes = 4096.0 * kMib;

}  // namespace

absl::StatusOr<std::unique_ptr<DiskCache>> DiskCache::Start(std::unique_ptr<NodeFolder> folder,
                                                            ContentHash key,
                                                            TransferBuffers buffers) {
  // Above the descriptors that a worker is given, so that setting those up cannot overwrite it.
  constexpr int kLeastFd = 16;
  const FileDescriptor made(memfd_create("yoke-transfers", MFD_CLOEXEC));
  FileDescriptor file(fcntl(made.get(), F_DUPFD_CLOEXEC, kLeastFd));
  if (file.get() < 0 || ftruncate(file.get(), buffers.bytes()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot make the buffers for --conversation-dir");
  }
  ASSIGN_OR_RETURN(Mapping memory, MapShared(file.get(), buffers.bytes()));
  std::unique_ptr<DiskCache> cache(
      new DiskCache(std::move(folder), key, buffers, std::move(file), std::move(memory)));
  // A single writer keeps a node's deletion and its next write in order.
  for (int i = 0; i <= kReaders; ++i) {
    cache->threads_.emplace_back(&DiskCache::Work, cache.get(),
                                 std::ref(i == 0 ? cache->writes_ : cache->reads_));
  }
  return cache;
}

DiskCache::DiskCache(std::unique_ptr<NodeFolder> folder, ContentHash key, TransferBuffers buffers,
                     FileDescriptor file, Mapping memory)
    : folder_(std::move(folder)),
      key_(key),
      buffers_(buffers),
      file_(std::move(file)),
      memory_(std::move(memory)),
      allowance_bytes_(kCheckpointBurstBytes),
      free_pages_(FreeList(buffers.pages())),
      free_checkpoints_{buffers.checkpoint_page()} {}

DiskCache::~DiskCache() {
  is_closing_ = true;
  reads_.Close();
  writes_.Close();
  threads_.clear();
  folder_->Tidy();
}

void DiskCache::SetWake(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
}

bool DiskCache::is_stalled() const {
  const std::lock_guard lock(mutex_);
  return !job_starts_.empty() && Clock::now() - *job_starts_.begin() > kStallTime;
}

int DiskCache::pending_writes() const {
  const std::lock_guard lock(mutex_);
  return pending_writes_;
}

// A checkpoint is the page that it lies in, unless it lies between two, and then the state.
std::span<std::byte> DiskCache::PayloadOf(const NodeName& name, int page_buffer) const {
  const int64_t begin = buffers_.PageOffset(page_buffer + (name.tokens == 0 ? 1 : 0));
  const int64_t end =
      buffers_.PageOffset(page_buffer + 1) + (name.is_checkpoint() ? buffers_.state_bytes : 0);
  return buffers().subspan(begin, end - begin);
}

std::shared_ptr<Transfer> DiskCache::TakeBuffer(const NodeName& name, Transfer::State state) {
  const std::lock_guard lock(mutex_);
  std::vector<int>& free = name.is_checkpoint() ? free_checkpoints_ : free_pages_;
  if (free.empty()) return nullptr;
  if (state == Transfer::State::kExporting) ++pending_writes_;
  return {new Transfer{name, TakeFrom(free), state}, [this](const Transfer* transfer) {
            Release(*transfer);
            delete transfer;
          }};
}

void DiskCache::Release(const Transfer& transfer) {
  const bool is_write = transfer.state == Transfer::State::kExporting;
  if (is_write) folder_->Unreserve(transfer.name.hash);
  const std::lock_guard lock(mutex_);
  if (is_write) --pending_writes_;
  (transfer.name.is_checkpoint() ? free_checkpoints_ : free_pages_).push_back(transfer.page_buffer);
}

std::shared_ptr<Transfer> DiskCache::StartRead(const NodeName& name) {
  std::shared_ptr<Transfer> transfer = TakeBuffer(name, Transfer::State::kReading);
  if (transfer == nullptr) return nullptr;
  reads_.Push([this, wanted = std::weak_ptr(transfer)] {
    const std::shared_ptr<Transfer> read = wanted.lock();
    if (read == nullptr) return;
    const bool is_sound = folder_->Read(read->name, PayloadOf(read->name, read->page_buffer));
    read->state = is_sound ? Transfer::State::kRead : Transfer::State::kFailed;
    if (!is_sound) Tidy();
  });
  return transfer;
}

bool DiskCache::MayWrite(const NodeName& name, bool is_urgent) {
  const Clock::time_point now = Clock::now();
  const std::chrono::duration<double> passed = now - std::exchange(allowance_time_, now);
  allowance_bytes_ = std::min(allowance_bytes_ + passed.count() * kCheckpointBytesPerSecond,
                              kCheckpointBurstBytes);
  const std::lock_guard lock(mutex_);
  if (!name.is_checkpoint()) return std::ssize(free_pages_) > buffers_.pages() / 2;
  return !free_checkpoints_.empty() && (is_urgent || allowance_bytes_ > 0);
}

std::shared_ptr<Transfer> DiskCache::Reserve(const NodeName& name) {
  const int64_t bytes = std::ssize(PayloadOf(name, 0));
  if (!folder_->Reserve(name, bytes)) return nullptr;
  if (name.is_checkpoint()) allowance_bytes_ -= static_cast<double>(bytes);
  return TakeBuffer(name, Transfer::State::kExporting);
}

void DiskCache::StartWrite(std::shared_ptr<Transfer> transfer) {
  writes_.Push([this, transfer = std::move(transfer)] {
    folder_->Write(transfer->name, PayloadOf(transfer->name, transfer->page_buffer));
    folder_->Tidy();
  });
}

void DiskCache::Tidy() {
  writes_.Push([this] { folder_->Tidy(); });
}

void DiskCache::Work(Jobs& jobs) {
  while (std::optional<std::function<void()>> job = jobs.Pop()) {
    std::unique_lock lock(mutex_);
    const auto start = job_starts_.insert(Clock::now());
    lock.unlock();
    if (!is_closing_) (*job)();
    job.reset();  // Frees its buffer, which the scheduler may be waiting for.
    lock.lock();
    job_starts_.erase(start);
    wake_();
  }
}

}  // namespace yoke
