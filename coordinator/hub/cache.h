// One repository's part of the cache that huggingface_hub keeps:
//
//   models--OWNER--NAME/blobs/DIGEST              the bytes
//                      /snapshots/COMMIT/PATH     a link to them
//                      /refs/main                 the commit
//   .locks/models--OWNER--NAME/DIGEST.lock        held while a blob is written
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace yoke::hub {

class Cache {
 public:
  using Path = std::filesystem::path;

  Cache(const Path& root, const std::string& repository);

  Path blob(const std::string& digest) const { return folder_ / "blobs" / digest; }
  Path lock(const std::string& digest) const { return locks_ / (digest + ".lock"); }
  Path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

  // The main branch's first, then the newest.
  std::vector<std::string> Commits() const;
  // Those that are complete.
  std::set<std::string> Files(const std::string& commit) const;

  // Makes the folders of the blobs and the locks.
  absl::Status Prepare() const;
  absl::Status Link(const std::string& commit, const std::string& name,
                    const std::string& digest) const;
  absl::Status SetMain(const std::string& commit) const;

 private:
  std::string Main() const;

  Path folder_;
  Path locks_;
};

// ResourceExhausted if the disk is full, and otherwise FailedPrecondition.
absl::Status CannotWrite(const std::filesystem::path& path, std::error_code error);

}  // namespace yoke::hub
