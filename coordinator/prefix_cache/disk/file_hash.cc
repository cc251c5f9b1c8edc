#include "coordinator/prefix_cache/disk/file_hash.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <thread>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/base/file_descriptor.h"
#include "common/base/file_io.h"
#include "coordinator/prefix_cache/disk/node_file.h"

namespace yoke {
namespace {

// A file's hash is that of its pieces' hashes, so this is a part of the stored format.
constexpr int64_t kPieceBytes = 4 * kMib;
constexpr int kThreads = 8;

// No program can set the time of the last change, so even `cp -p` shows in it.
ContentHash IdentityOf(const struct stat& facts) {
  const std::array<int64_t, 6> fields = {static_cast<int64_t>(facts.st_ino),
                                         facts.st_size,
                                         facts.st_mtim.tv_sec,
                                         facts.st_mtim.tv_nsec,
                                         facts.st_ctim.tv_sec,
                                         facts.st_ctim.tv_nsec};
  return ContentHash::Of(std::as_bytes(std::span(fields)));
}

absl::StatusOr<ContentHash> HashPieces(int file, int64_t bytes, const std::string& failure,
                                       const HashProgress& progress) {
  std::vector<ContentHash> pieces(DivideUp(bytes, kPieceBytes));
  std::atomic<int64_t> next = 0;
  std::atomic<int> error = 0;
  // Returns false when no piece is left.
  const auto hash_next = [&](std::vector<std::byte>& buffer) {
    const int64_t piece = next++;
    if (piece >= std::ssize(pieces) || error != 0) return false;
    buffer.resize(std::min(kPieceBytes, bytes - piece * kPieceBytes));
    if (!ReadAt(file, piece * kPieceBytes, buffer)) error = errno;
    pieces[piece] = ContentHash::Of(buffer);
    return true;
  };
  std::vector<std::jthread> threads(kThreads - 1);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&](const std::stop_token& stop) {
      for (std::vector<std::byte> buffer; !stop.stop_requested() && hash_next(buffer);) {
      }
    });
  }
  for (std::vector<std::byte> buffer; hash_next(buffer);) {
    RETURN_IF_ERROR(progress(std::min(next * kPieceBytes, bytes)));
  }
  threads.clear();
  if (error != 0) return absl::ErrnoToStatus(error, failure);
  return ContentHash::Of(std::as_bytes(std::span(pieces)));
}

}  // namespace

absl::StatusOr<ContentHash> HashFile(const std::filesystem::path& file,
                                     const std::filesystem::path& folder,
                                     const HashProgress& progress) {
  const std::string failure = "cannot read " + file.string();
  const FileDescriptor opened(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat facts{};
  if (opened.get() < 0 || fstat(opened.get(), &facts) != 0) {
    return absl::ErrnoToStatus(errno, failure);
  }
  std::error_code ignored;
  const std::string path = std::filesystem::canonical(file, ignored);
  const NodeName name = {.parent = ContentHash::Of(path), .hash = IdentityOf(facts)};
  const std::filesystem::path note = folder / (name.parent.Hex() + ".weights");
  ContentHash hash;
  const std::span<std::byte> payload = std::as_writable_bytes(std::span(&hash, 1));
  if (ReadNodeFile(note, name, payload)) return hash;

  ASSIGN_OR_RETURN(hash, HashPieces(opened.get(), facts.st_size, failure, progress));
  if (stat(file.c_str(), &facts) != 0 || IdentityOf(facts) != name.hash) {
    return absl::AbortedError(file.string() + " changed while it was being read");
  }
  WriteNodeFile(note, name, payload);  // Without the note, the next start only takes longer.
  return hash;
}

}  // namespace yoke
