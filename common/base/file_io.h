// Reads and writes that the kernel may cut short, carried through to their end.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

namespace yoke {

// `call` is pread or pwrite. Returns false and sets errno on failure, and at the end of the file.
template <typename Call, typename Byte>
bool RepeatUntilDone(Call call, int file, int64_t offset, std::span<Byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t done = TEMP_FAILURE_RETRY(call(file, bytes.data(), bytes.size(), offset));
    if (done == 0) errno = ENODATA;
    if (done <= 0) return false;
    bytes = bytes.subspan(done);
    offset += done;
  }
  return true;
}

inline bool ReadAt(int file, int64_t offset, std::span<std::byte> bytes) {
  return RepeatUntilDone(pread, file, offset, bytes);
}

inline bool WriteAt(int file, int64_t offset, std::span<const std::byte> bytes) {
  return RepeatUntilDone(pwrite, file, offset, bytes);
}

}  // namespace yoke
