#include "coordinator/prefix_cache/disk/node_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <system_error>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"

namespace yoke {
namespace {

constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kNanosecondsPerSecond = 1'000'000'000;

bool MeansFull(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

// Returns 0 or an errno.
int MakePrivateFolder(const std::filesystem::path& path) {
  if (mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST) return 0;
  if (errno != ENOENT || !path.has_parent_path()) return errno;
  if (const int error = MakePrivateFolder(path.parent_path())) return error;
  return mkdir(path.c_str(), S_IRWXU) == 0 || errno == EEXIST ? 0 : errno;
}

}  // namespace

absl::StatusOr<std::unique_ptr<NodeFolder>> NodeFolder::Open(std::filesystem::path path,
                                                             int64_t budget_bytes, Warn warn) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files is then an error like any other.
  int error = MakePrivateFolder(path);
  if (error == 0 && access((path / ".").c_str(), R_OK | W_OK | X_OK) != 0) error = errno;
  if (error != 0 && !MeansFull(error)) {
    return absl::FailedPreconditionError(
        absl::StrFormat("--conversation-dir %s cannot be used: %s%s", path.string(),
                        std::generic_category().message(error),
                        error == EROFS ? " (under systemd, name it in ReadWritePaths=)" : ""));
  }
  std::unique_ptr<NodeFolder> folder(
      new NodeFolder(std::move(path), budget_bytes, std::move(warn)));
  folder->List();
  folder->Tidy();
  return folder;
}

void NodeFolder::List() {
  const std::lock_guard lock(mutex_);
  const int64_t now = Now();
  std::error_code error;
  for (std::filesystem::directory_iterator file(path_, error), end; file != end;
       file.increment(error)) {
    std::string file_name = file->path().filename();
    const bool is_partial = file_name.ends_with(kPartialSuffix);
    if (is_partial) file_name.resize(file_name.size() - kPartialSuffix.size());
    const std::optional<NodeName> name = NodeName::Parse(file_name);
    struct stat facts{};
    if (!name || lstat(file->path().c_str(), &facts) != 0 || !S_ISREG(facts.st_mode)) continue;
    if (is_partial) {
      unlink(file->path().c_str());
      continue;
    }
    const int64_t seconds = std::clamp<int64_t>(facts.st_mtime, 0, now / kNanosecondsPerSecond);
    index_.Put({*name, RoundUp(facts.st_size, kBlockBytes),
                std::min(seconds * kNanosecondsPerSecond + facts.st_mtim.tv_nsec, now)});
  }
  EvictDownTo(budget_bytes_, {});
}

DiskUse NodeFolder::use() const {
  const std::lock_guard lock(mutex_);
  DiskUse use = use_;
  use.budget_bytes = budget_bytes_;
  use.stored_bytes = index_.bytes();
  return use;
}

bool NodeFolder::Holds(ContentHash hash) const {
  const std::lock_guard lock(mutex_);
  return VersionOf(hash).has_value();
}

std::optional<int64_t> NodeFolder::VersionOf(ContentHash hash) const {
  const DiskIndex::Entry* entry = index_.Find(hash);
  return entry != nullptr && entry->is_written ? std::optional(entry->reserved_at) : std::nullopt;
}

bool NodeFolder::Expects(ContentHash hash) const {
  const std::lock_guard lock(mutex_);
  return index_.Find(hash) != nullptr;
}

std::vector<NodeName> NodeFolder::CheckpointsUnder(ContentHash parent) const {
  const std::lock_guard lock(mutex_);
  return index_.CheckpointsUnder(parent);
}

void NodeFolder::NoteUse(ContentHash hash) {
  const std::lock_guard lock(mutex_);
  SetUsedAt(hash, Now());
}

void NodeFolder::NoteSuperseded(ContentHash hash) {
  const std::lock_guard lock(mutex_);
  SetUsedAt(hash, 0);
}

int64_t NodeFolder::Now() {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  return last_use_ = std::max(last_use_ + 1, now.count());
}

void NodeFolder::SetUsedAt(ContentHash hash, int64_t used_at) {
  const DiskIndex::Entry* entry = index_.Find(hash);
  if (entry == nullptr || entry->used_at == used_at) return;
  untidy_.insert(entry->name);
  index_.Put({entry->name, entry->bytes, used_at, entry->is_written, entry->reserved_at});
}

void NodeFolder::Drop(ContentHash hash) {
  for (const NodeName& name : index_.RemoveBranch(hash)) untidy_.insert(name);
}

bool NodeFolder::EvictDownTo(int64_t bytes, ContentHash kept) {
  while (index_.bytes() > bytes) {
    const DiskIndex::Entry* victim = index_.Victim(kept);
    if (victim == nullptr || bytes < 0) return false;
    Drop(victim->name.hash);
  }
  return true;
}

bool NodeFolder::Reserve(const NodeName& name, int64_t payload_bytes) {
  const int64_t bytes = RoundUp(kNodeHeaderBytes + payload_bytes, kBlockBytes);
  const std::lock_guard lock(mutex_);
  if (!EvictDownTo(budget_bytes_ - bytes, name.parent)) return false;
  const int64_t now = Now();
  index_.Put({name, bytes, now, /*is_written=*/false, now});
  return true;
}

void NodeFolder::Unreserve(ContentHash hash) {
  const std::lock_guard lock(mutex_);
  const DiskIndex::Entry* entry = index_.Find(hash);
  if (entry != nullptr && !entry->is_written) Drop(hash);
}

// Whatever has spoiled one file has likely spoiled the later ones, and the request that now
// computes them writes them anew only if they are gone.
bool NodeFolder::Read(const NodeName& name, std::span<std::byte> payload) {
  std::unique_lock lock(mutex_);
  const std::optional<int64_t> version = VersionOf(name.hash);
  if (!version) return false;
  lock.unlock();
  const bool is_sound = ReadNodeFile(path_ / name.FileName(), name, payload);
  lock.lock();
  if (is_sound) {
    use_.read_bytes += std::ssize(payload);
  } else if (VersionOf(name.hash) == version) {
    ++use_.failed_reads;
    Drop(name.hash);
  }
  return is_sound;
}

void NodeFolder::Write(const NodeName& name, std::span<const std::byte> payload) {
  Tidy();  // Evicted files go first, so the budget holds at every moment.
  if (!Expects(name.hash)) return;
  int error = MakePrivateFolder(path_);  // Deleting the folder is a way to empty it.
  if (error == 0) error = WriteNodeFile(path_ / name.FileName(), name, payload);
  if (error != 0) return NoteFailedWrite(name, error);
  const std::lock_guard lock(mutex_);
  use_.written_bytes += std::ssize(payload);
  untidy_.insert(name);
  if (const DiskIndex::Entry* entry = index_.Find(name.hash)) {
    index_.Put({name, entry->bytes, entry->used_at, /*is_written=*/true, entry->reserved_at});
  }
}

void NodeFolder::NoteFailedWrite(const NodeName& name, int error) {
  {
    const std::lock_guard lock(mutex_);
    ++use_.failed_writes;
    Drop(name.hash);
    if (!warned_errors_.insert(MeansFull(error) ? ENOSPC : error).second) return;
  }
  warn_(absl::StrFormat("cannot store conversations in %s: %s. Replies are not affected%s",
                        path_.string(), std::generic_category().message(error),
                        MeansFull(error) ? "; make room, or lower --conversation-disk-mib" : ""));
}

void NodeFolder::Tidy() {
  for (std::unique_lock lock(mutex_); !untidy_.empty();) {
    const NodeName name = untidy_.extract(untidy_.begin()).value();
    const std::optional<int64_t> version = VersionOf(name.hash);
    const bool stays = version.has_value();
    const int64_t used_at = stays ? index_.Find(name.hash)->used_at : 0;
    lock.unlock();
    const std::filesystem::path file = path_ / name.FileName();
    const timespec time = {used_at / kNanosecondsPerSecond, used_at % kNanosecondsPerSecond};
    const std::array times = {time, time};
    const bool is_lost = stays && utimensat(AT_FDCWD, file.c_str(), times.data(), 0) != 0;
    if (!stays) unlink(file.c_str());
    lock.lock();
    if (is_lost && VersionOf(name.hash) == version) Drop(name.hash);
  }
}

}  // namespace yoke
