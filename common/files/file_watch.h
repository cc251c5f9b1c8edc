// Tells whether files still hold what they held at first, without reading them.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <vector>

#include "common/base/file_descriptor.h"
#include "common/base/status.h"

namespace yoke {

struct WatchedFile {
  std::filesystem::path path;
  bool is_read_later = false;  // Whoever opened it goes on reading it, as through a mapping.
};

// A file counts as written once inotify reports a write, or its size or modification time changes
// with no event that accounts for it, as after a write through a mapping or from another NFS
// client. So `touch`, chmod and a new link are no change, and `cp -p` is one. Linux reports
// `touch -m` as a write. One thread may use this at a time.
class FileWatch {
 public:
  explicit FileWatch(const std::vector<WatchedFile>& files);

  // Fails, naming the file, if one that is read later has been written. If it passes, all earlier
  // reads saw the first contents. It takes a system call for each file.
  absl::Status CheckOpenFiles();

  // Fails, naming the file, if any path may now lead to other contents.
  absl::Status CheckPaths();

 private:
  struct File {
    WatchedFile given;
    FileDescriptor descriptor;  // It keeps the inode's number from being reused.
    int watch = -1;
    struct stat facts{};
    bool is_written = false;
  };

  void ReadEvents();
  bool IsWritten(File& file);

  FileDescriptor events_;
  std::vector<File> files_;
};

}  // namespace yoke
