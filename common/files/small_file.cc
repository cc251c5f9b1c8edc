#include "common/files/small_file.h"

#include <cerrno>
#include <fstream>

#include "absl/strings/strip.h"
#include "common/files/errors.h"
#include "common/files/open_failure.h"

namespace yoke {

absl::StatusOr<std::string> ReadSmallFile(const std::filesystem::path& path, int64_t most_bytes) {
  std::string text(most_bytes + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) return OpenFailure(path, errno);
  if (file.gcount() > most_bytes) {
    return InFile(path, Invalid("the file has more than %d bytes", most_bytes));
  }
  text.resize(file.gcount());
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

}  // namespace yoke
