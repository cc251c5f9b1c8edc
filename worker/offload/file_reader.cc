#include "worker/offload/file_reader.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

// O_DIRECT reads whole blocks, so a piece goes through a buffer, which stays in the L2 cache.
constexpr int64_t kBlockBytes = 4096;
constexpr int64_t kReadBytes = int64_t{256} * 1024;
constexpr int64_t kBufferBytes = kReadBytes + kBlockBytes;

int64_t SpannedBytes(const HostMatrix& matrix) {
  return (matrix.rows - 1) * matrix.row_stride_bytes + RowBytes(matrix);
}

// Returns 0, or the number of the error. Only the file's last block may come short.
int ReadBlocks(const FileDescriptor& file, int64_t offset_bytes, int64_t bytes, std::byte* out) {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(file.get(), out + done, RoundUp(bytes, kBlockBytes) - done, offset_bytes + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EIO;
    done += count;
  }
  return 0;
}

}  // namespace

absl::StatusOr<std::unique_ptr<FileReader>> FileReader::Open(std::span<const MappedFile> mappings) {
  std::unique_ptr<FileReader> reader(new FileReader());
  for (const MappedFile& mapping : mappings) {
    const char* path = mapping.path().c_str();
    FileDescriptor buffered(open(path, O_RDONLY | O_CLOEXEC));
    struct stat facts{};
    if (buffered.get() < 0 || fstat(buffered.get(), &facts) != 0) {
      return absl::ErrnoToStatus(errno, "cannot open " + mapping.path().string());
    }
    posix_fadvise(buffered.get(), 0, 0, POSIX_FADV_RANDOM);  // Only a hint.
    // To anyone else, Linux says that all pages are cached.
    const bool shows_cache = facts.st_uid == geteuid() || access(path, W_OK) == 0;
    reader->files_.push_back({mapping, std::move(buffered),
                              FileDescriptor(open(path, O_RDONLY | O_CLOEXEC | O_DIRECT)),
                              shows_cache});
  }
  return reader;
}

int FileReader::Pieces(const HostMatrix& matrix) {
  return static_cast<int>(DivideUp(SpannedBytes(matrix), kReadBytes));
}

bool FileReader::IsCached(const File& file, int64_t offset_bytes, int64_t bytes) {
  std::array<unsigned char, kBufferBytes / kBlockBytes> pages;
  auto* start = const_cast<std::byte*>(file.mapping.bytes().data()) + offset_bytes;
  return file.shows_cache && mincore(start, bytes, pages.data()) == 0 &&
         std::all_of(pages.begin(), pages.begin() + DivideUp(bytes, kBlockBytes),
                     [](unsigned char page) { return (page & 1) != 0; });
}

void FileReader::Read(const HostMatrix& matrix, int piece, std::byte* rows) {
  const auto file = std::ranges::find_if(files_, [&](const File& each) {
    const std::span<const std::byte> all = each.mapping.bytes();
    return matrix.data >= all.data() && matrix.data < all.data() + all.size();
  });
  YOKE_CHECK(file != files_.end());
  // These two count from the start of the matrix.
  const int64_t begin = piece * kReadBytes;
  const int64_t end = std::min(begin + kReadBytes, SpannedBytes(matrix));
  const int64_t in_file = matrix.data - file->mapping.bytes().data() + begin;
  const int64_t skew = in_file % kBlockBytes;
  const int64_t offset = in_file - skew;
  const int64_t bytes = skew + end - begin;

  alignas(kBlockBytes) std::byte buffer[kBufferBytes];
  const bool is_read = file->direct.get() >= 0 && !IsCached(*file, offset, bytes) &&
                       ReadBlocks(file->direct, offset, bytes, buffer) == 0;
  if (const int error = is_read ? 0 : ReadBlocks(file->buffered, offset, bytes, buffer)) {
    const std::lock_guard lock(mutex_);
    status_.Update(
        absl::ErrnoToStatus(error, "cannot read experts from " + file->mapping.path().string()));
    return;
  }
  const int64_t stride = matrix.row_stride_bytes;
  const int64_t row_bytes = RowBytes(matrix);
  for (int64_t row = begin / stride; row * stride < end; ++row) {
    const int64_t first = std::max(begin, row * stride);
    const int64_t count = std::min(end, row * stride + row_bytes) - first;
    if (count <= 0) continue;
    std::copy_n(buffer + skew + first - begin, count,
                rows + row * row_bytes + first - row * stride);
  }
}

absl::Status FileReader::status() const {
  const std::lock_guard lock(mutex_);
  return status_;
}

}  // namespace yoke
