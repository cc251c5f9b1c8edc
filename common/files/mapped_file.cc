#include "common/files/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "common/files/errors.h"
#include "common/files/open_failure.h"

namespace yoke {

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return OpenFailure(path, errno);
  const absl::Cleanup closer = [fd] { close(fd); };

  struct stat facts{};
  if (fstat(fd, &facts) != 0) return OpenFailure(path, errno);
  if (!S_ISREG(facts.st_mode)) return InFile(path, Invalid("not a regular file"));
  if (facts.st_size == 0) return InFile(path, Invalid("the file is empty"));

  const auto bytes = static_cast<size_t>(facts.st_size);
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) return OpenFailure(path, errno);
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
