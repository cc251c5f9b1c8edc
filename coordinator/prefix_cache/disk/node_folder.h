// The conversation folder: node files within a budget.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>

#include "common/base/status.h"
#include "coordinator/prefix_cache/disk/disk_index.h"
#include "coordinator/prefix_cache/disk/disk_use.h"

namespace yoke {

// Files of all models share the budget, and files with other names are left alone. Once it is open,
// nothing here fails: a node that cannot be read is a miss, and one that cannot be written costs a
// warning for each cause.
//
// Any thread may call any method. Only the last three wait for the disk.
class NodeFolder {
 public:
  using Warn = std::function<void(const std::string&)>;

  // Makes the folder if need be, lists it, deletes partial files and evicts down to the budget.
  // Fails if it is no folder that this user can write to, but not because its disk is full.
  static absl::StatusOr<std::unique_ptr<NodeFolder>> Open(std::filesystem::path path,
                                                          int64_t budget_bytes, Warn warn);

  const std::filesystem::path& path() const { return path_; }
  DiskUse use() const;

  bool Holds(ContentHash hash) const;
  // Also if its room is only reserved.
  bool Expects(ContentHash hash) const;
  // The fewest tokens first.
  std::vector<NodeName> CheckpointsUnder(ContentHash parent) const;

  // These two make a node the last to be evicted, or the first. They ignore one that is not there.
  void NoteUse(ContentHash hash);
  void NoteSuperseded(ContentHash hash);

  // Evicts to make room for a node. If that works, Write or Unreserve must follow.
  bool Reserve(const NodeName& name, int64_t payload_bytes);
  // Does nothing after Write.
  void Unreserve(ContentHash hash);

  // After a failure of either, the node and its descendants are gone.
  bool Read(const NodeName& name, std::span<std::byte> payload);
  void Write(const NodeName& name, std::span<const std::byte> payload);
  // Brings the files in line with the evictions and uses so far.
  void Tidy();

 private:
  NodeFolder(std::filesystem::path path, int64_t budget_bytes, Warn warn)
      : path_(std::move(path)), budget_bytes_(budget_bytes), warn_(std::move(warn)) {}

  void List();
  void NoteFailedWrite(const NodeName& name, int error);
  // These need `mutex_`.
  int64_t Now();
  // Of a node's file, if it is written. While one is read or touched without the lock, it may be
  // dropped and written anew, and the new one is not to blame for a failure.
  std::optional<int64_t> VersionOf(ContentHash hash) const;
  void SetUsedAt(ContentHash hash, int64_t used_at);
  void Drop(ContentHash hash);
  bool EvictDownTo(int64_t bytes, ContentHash kept);

  const std::filesystem::path path_;
  const int64_t budget_bytes_;
  const Warn warn_;

  mutable std::mutex mutex_;  // Guards the rest.
  DiskIndex index_;
  std::set<NodeName> untidy_;  // Whose files are to be deleted, or to get another time.
  int64_t last_use_ = 0;       // In nanoseconds, like the files' modification times.
  std::set<int> warned_errors_;
  DiskUse use_;
};

}  // namespace yoke
