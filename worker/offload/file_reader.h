// Reads the matrices of a model whose experts do not all fit in RAM. Page faults would read in
// small pieces, one at a time for each thread, and through a page cache that has no room to keep
// them.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "common/base/file_descriptor.h"
#include "common/files/mapped_file.h"
#include "kernels/operands.h"

namespace yoke {

inline int64_t RowBytes(const HostMatrix& matrix) {
  return WeightBytes(matrix.type, matrix.columns);
}

// Takes what the page cache has from there, and the rest with O_DIRECT where the file system allows
// that. Any thread may call any method.
class FileReader {
 public:
  static absl::StatusOr<std::unique_ptr<FileReader>> Open(std::span<const MappedFile> mappings);

  // A matrix is read in so many pieces, which different threads may take.
  static int Pieces(const HostMatrix& matrix);

  // Blocks until a piece of `matrix`, which lies in one of the mappings, is in its place among the
  // rows at `rows`, which have no gaps. A failure shows in status().
  void Read(const HostMatrix& matrix, int piece, std::byte* rows);

  // The first failure. What has been read since is void.
  absl::Status status() const;

 private:
  struct File {
    const MappedFile& mapping;
    FileDescriptor buffered;
    FileDescriptor direct;     // May be none.
    bool shows_cache = false;  // Whether mincore tells the truth.
  };

  FileReader() = default;

  static bool IsCached(const File& file, int64_t offset_bytes, int64_t bytes);

  std::vector<File> files_;
  mutable std::mutex mutex_;
  absl::Status status_;  // Guarded by mutex_.
};

}  // namespace yoke
