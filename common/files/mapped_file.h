// A whole file in memory, read-only.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "common/base/status.h"

namespace yoke {

// The bytes keep their address when this is moved.
class MappedFile {
 public:
  // Fails, naming `path`, if that is missing, unreadable, empty, no regular file, or a Git LFS
  // pointer.
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::span<const std::byte> bytes() const { return {data_.get(), data_.get_deleter().bytes}; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(data_.get()), bytes().size()};
  }

  const std::filesystem::path& path() const { return path_; }

  // Takes the pages read so far out of this process's resident memory. They stay readable.
  void ReleasePages() const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };

  MappedFile(std::filesystem::path path, std::byte* data, size_t bytes)
      : path_(std::move(path)), data_(data, Unmap{bytes}) {}

  std::filesystem::path path_;
  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace yoke
