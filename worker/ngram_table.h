// A table of rows that hashes of the last few tokens select. It stays in its file.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "common/base/arithmetic.h"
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

  int length() const { return spec_.longest; }  // Of an n-gram.
  int width() const { return RoundUp(spec_.width(), kGroupWeights); }

  // For each sequence, writes the rows for its last token side by side, width() floats apart. Fails
  // if the file cannot be read. Any thread may call it.
  absl::Status LookUp(std::span<const std::span<const int32_t>> sequences, float* out);

 private:
  static constexpr int kLocks = 256;
  static constexpr int32_t kNoRow = -1;

  NgramTable(const NgramTableSpec& spec, FileDescriptor file, int64_t offset_bytes,
             std::unique_ptr<cpu::ThreadPool> readers);

  int64_t OffsetOf(int32_t row) const { return offset_bytes_ + row * row_bytes_; }
  // Returns 0, or the number of the error. `flags` are preadv2's.
  int Read(int32_t row, std::span<float> out, int flags);

  const NgramTableSpec spec_;
  const FileDescriptor file_;
  const int64_t offset_bytes_;
  const int64_t row_bytes_;
  const std::unique_ptr<cpu::ThreadPool> readers_;
  // A row can lie only in the cache's line with its number, modulo their count.
  std::vector<int32_t> cached_rows_;
  std::vector<std::byte> lines_;
  std::array<std::mutex, kLocks> locks_;  // Likewise for lines.
  std::mutex lookup_mutex_;               // Guards `readers_` and the next.
  std::vector<int32_t> wanted_;
};

}  // namespace yoke
