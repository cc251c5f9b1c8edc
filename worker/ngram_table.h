// A table of rows that hashes of the last few tokens select. It stays in its file.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "common/base/file_descriptor.h"
#include "common/model/blocks/ngram_embedding.h"
#include "kernels/cpu/thread_pool.h"

namespace yoke {

// Rows are read with many requests under way at once, and the last ones are kept in a cache.
class NgramTable {
 public:
  // `cpus` are as in MakeCpuBackend.
  static absl::StatusOr<std::unique_ptr<NgramTable>> Open(const ModelSpec& model,
                                                          const std::vector<int>& cpus);

  // For each sequence, the rows for its last token side by side, and zeros up to a whole group.
  // The result is valid until the next call. Fails if the file cannot be read.
  absl::StatusOr<std::span<const float>> LookUp(
      std::span<const std::span<const int32_t>> sequences);

 private:
  static constexpr int kLocks = 256;
  static constexpr int32_t kNoRow = -1;

  NgramTable(const NgramTableSpec& spec, FileDescriptor file, int64_t offset_bytes,
             std::unique_ptr<cpu::ThreadPool> readers);

  // Has the disk fetch those that are not cached, all at once and without waiting for it.
  void AskFor(std::span<const int32_t> rows);
  // Returns 0, or the number of the error.
  int Read(int32_t row, std::span<float> out);

  const NgramTableSpec spec_;
  const FileDescriptor file_;
  const int64_t offset_bytes_;
  const int64_t row_bytes_;
  const std::unique_ptr<cpu::ThreadPool> readers_;
  // A row can lie only in the cache's line with its number, modulo their count.
  std::vector<int32_t> cached_rows_;
  std::vector<std::byte> lines_;
  std::array<std::mutex, kLocks> locks_;  // Likewise for lines.
  std::vector<int32_t> wanted_;
  std::vector<float> result_;
};

}  // namespace yoke
