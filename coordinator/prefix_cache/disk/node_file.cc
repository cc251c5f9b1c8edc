#include "coordinator/prefix_cache/disk/node_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cinttypes>
#include <cstdio>

#include "absl/strings/str_format.h"
#include "common/base/file_descriptor.h"
#include "common/base/file_io.h"

namespace yoke {
namespace {

struct Header {
  Header() = default;
  Header(const NodeName& name, std::span<const std::byte> payload)
      : tokens(name.tokens),
        parent(name.parent),
        hash(name.hash),
        payload_bytes(payload.size()),
        checksum(ContentHash::Of(payload)) {}

  bool operator==(const Header&) const = default;

  std::array<char, 8> magic = {'Y', 'O', 'K', 'E', 'N', 'O', 'D', 'E'};
  uint32_t version = kNodeFileVersion;
  uint32_t tokens = 0;
  ContentHash parent, hash;
  uint64_t payload_bytes = 0;
  ContentHash checksum;
};

static_assert(sizeof(Header) == kNodeHeaderBytes && std::endian::native == std::endian::little);

}  // namespace

std::optional<NodeName> NodeName::Parse(std::string_view file_name) {
  NodeName name;
  // NOLINTNEXTLINE(cert-err34-c): the name is rebuilt and compared, which catches every mistake.
  std::sscanf(std::string(file_name).c_str(),
              "%16" SCNx64 "%16" SCNx64 "-%2d-%16" SCNx64 "%16" SCNx64, &name.parent.high,
              &name.parent.low, &name.tokens, &name.hash.high, &name.hash.low);
  const bool is_valid = name.tokens >= 0 && name.tokens <= kPageTokens;
  return is_valid && name.FileName() == file_name ? std::optional(name) : std::nullopt;
}

std::string NodeName::FileName() const {
  return absl::StrFormat("%s-%02d-%s.%s", parent.Hex(), tokens, hash.Hex(),
                         is_checkpoint() ? "checkpoint" : "page");
}

int WriteNodeFile(const std::filesystem::path& path, const NodeName& name,
                  std::span<const std::byte> payload) {
  const std::string partial = path.string().append(kPartialSuffix);
  // Only a new file is sure to have these permissions, and to be no link.
  unlink(partial.c_str());
  const FileDescriptor file(
      open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (file.get() < 0) return errno;
  const Header header(name, payload);
  if (WriteAt(file.get(), 0, std::as_bytes(std::span(&header, 1))) &&
      WriteAt(file.get(), kNodeHeaderBytes, payload) &&
      std::rename(partial.c_str(), path.c_str()) == 0) {
    return 0;
  }
  const int error = errno;
  unlink(partial.c_str());
  return error;
}

bool ReadNodeFile(const std::filesystem::path& path, const NodeName& name,
                  std::span<std::byte> payload) {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  struct stat facts{};
  Header header;
  return fstat(file.get(), &facts) == 0 && facts.st_uid == geteuid() &&
         facts.st_size == kNodeHeaderBytes + std::ssize(payload) &&
         ReadAt(file.get(), 0, std::as_writable_bytes(std::span(&header, 1))) &&
         ReadAt(file.get(), kNodeHeaderBytes, payload) && header == Header(name, payload);
}

}  // namespace yoke
