#include "common/files/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "common/files/errors.h"

namespace yoke {
namespace {

absl::Status SystemFailure(const std::filesystem::path& path) {
  const int error = errno;
  const absl::StatusCode code =
      error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kFailedPrecondition;
  return InFile(path, {code, std::generic_category().message(error)});
}

}  // namespace

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return SystemFailure(path);
  const absl::Cleanup closer = [fd] { close(fd); };

  struct stat facts{};
  if (fstat(fd, &facts) != 0) return SystemFailure(path);
  if (!S_ISREG(facts.st_mode)) return InFile(path, Invalid("not a regular file"));
  if (facts.st_size == 0) return InFile(path, Invalid("the file is empty"));

  const auto bytes = static_cast<size_t>(facts.st_size);
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) return SystemFailure(path);
  MappedFile file(path, static_cast<std::byte*>(data), bytes);
  if (file.text().starts_with("version https://git-lfs.")) {
    return InFile(path, Invalid("this is a Git LFS pointer, so the content was not downloaded; run "
                                "`git lfs pull` in its repository"));
  }
  return file;
}

void MappedFile::ReleasePages() const { madvise(data_.get(), bytes().size(), MADV_DONTNEED); }

void MappedFile::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

}  // namespace yoke
