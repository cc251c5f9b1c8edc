#include "worker/ngram_table.h"

#include <fcntl.h>
#include <sys/uio.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "absl/container/inlined_vector.h"
#include "common/model/rank_layout.h"
#include "kernels/formats/dequantise.h"

namespace yoke {
namespace {

// Waking threads would take longer than reading this many rows.
constexpr int kTaskRows = 256;

}  // namespace

absl::StatusOr<std::unique_ptr<NgramTable>> NgramTable::Open(const ModelSpec& model,
                                                             const std::vector<int>& cpus) {
  const std::byte* data = NgramTableOf(model).rows.data;
  const auto mapping = std::ranges::find_if(model.files->mappings, [&](const MappedFile& file) {
    return data >= file.bytes().data() && data < file.bytes().data() + file.bytes().size();
  });
  YOKE_CHECK(mapping != model.files->mappings.end());
  FileDescriptor file(open(mapping->path().c_str(), O_RDONLY | O_CLOEXEC));
  if (file.get() < 0) return absl::ErrnoToStatus(errno, "cannot open " + mapping->path().string());
  posix_fadvise(file.get(), 0, 0, POSIX_FADV_RANDOM);  // Only a hint.
  std::vector<int> readers = cpus;
  readers[0] = -1;  // The back end has pinned this thread already.
  ASSIGN_OR_RETURN(auto pool, cpu::ThreadPool::Create(readers));
  return std::unique_ptr<NgramTable>(new NgramTable(
      NgramTableOf(model), std::move(file), data - mapping->bytes().data(), std::move(pool)));
}

NgramTable::NgramTable(const NgramTableSpec& spec, FileDescriptor file, int64_t offset_bytes,
                       std::unique_ptr<cpu::ThreadPool> readers)
    : spec_(spec),
      file_(std::move(file)),
      offset_bytes_(offset_bytes),
      row_bytes_(spec.rows.row_stride_bytes),
      readers_(std::move(readers)),
      cached_rows_(std::min<int64_t>(kRowCacheBytes / (row_bytes_ + int64_t{sizeof(int32_t)}),
                                     spec.rows.rows),
                   kNoRow),
      lines_(cached_rows_.size() * row_bytes_) {}

int NgramTable::Read(int32_t row, std::span<float> out, int flags) {
  const size_t line = row % cached_rows_.size();
  std::byte* bytes = &lines_[line * row_bytes_];
  const std::lock_guard lock(locks_[line % kLocks]);
  if (cached_rows_[line] != row) {
    cached_rows_[line] = kNoRow;
    const iovec target = {bytes, static_cast<size_t>(row_bytes_)};
    const ssize_t count = preadv2(file_.get(), &target, 1, OffsetOf(row), flags);
    if (count != row_bytes_) return count < 0 ? errno : EIO;
    cached_rows_[line] = row;
  }
  Dequantise(spec_.rows.type, bytes, out);
  for (float& value : out) value *= spec_.rows.scale;
  return 0;
}

absl::Status NgramTable::LookUp(std::span<const std::span<const int32_t>> sequences, float* out) {
  const std::lock_guard lock(lookup_mutex_);
  const size_t heads = spec_.heads.size();
  const size_t columns = spec_.rows.columns;
  wanted_.resize(sequences.size() * heads);
  for (size_t i = 0; i < sequences.size(); ++i) spec_.FindRows(sequences[i], &wanted_[i * heads]);

  const int tasks = DivideUp(static_cast<int>(wanted_.size()), kTaskRows);
  std::atomic<int> failure = 0;
  readers_->Run(tasks, [&](int task, int /*thread*/) {
    const auto read = [&](size_t i, int flags) {
      return Read(wanted_[i], {&out[i / heads * width() + i % heads * columns], columns}, flags);
    };
    // The disk is asked for all that the page cache lacks, before anything waits for it.
    absl::InlinedVector<size_t, kTaskRows> missing;
    const size_t first = size_t{kTaskRows} * task;
    for (size_t i = first; i < std::min(first + kTaskRows, wanted_.size()); ++i) {
      if (read(i, RWF_NOWAIT) == 0) continue;
      posix_fadvise(file_.get(), OffsetOf(wanted_[i]), row_bytes_, POSIX_FADV_WILLNEED);
      missing.push_back(i);
    }
    for (const size_t i : missing) {
      if (const int error = read(i, 0); error != 0) failure = error;
    }
  });
  if (failure != 0) return absl::ErrnoToStatus(failure, "cannot read the model's n-gram table");
  return absl::OkStatus();
}

}  // namespace yoke
