#include "common/files/open_failure.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <system_error>

#include "absl/strings/str_replace.h"
#include "common/files/errors.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;

std::string UserName() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> strings;
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_name : std::to_string(geteuid());
}

std::string ShellWord(const std::string& text) {
  return "'" + absl::StrReplaceAll(text, {{"'", "'\\''"}}) + "'";
}

// Follows `path` through its links, as far as this user may.
std::string Remedy(const fs::path& path) {
  constexpr int kMostLinks = 40;
  std::error_code ignored;
  fs::path target = fs::absolute(path, ignored);
  for (int links = 0; links < kMostLinks && fs::is_symlink(target, ignored); ++links) {
    target = target.parent_path() / fs::read_symlink(target, ignored);
  }
  fs::path closed;
  for (const fs::path& part : target.parent_path()) {
    closed /= part;
    if (access(closed.c_str(), X_OK) != 0) break;
  }
  const bool is_folder_closed = access(closed.c_str(), X_OK) != 0;
  const std::string user = UserName();
  return absl::StrFormat(" for the user %s. To allow it: sudo setfacl %s %s %s", user,
                         is_folder_closed ? "-m" : "-Rm",
                         ShellWord("u:" + user + (is_folder_closed ? ":x" : ":rX")),
                         ShellWord(is_folder_closed ? closed : target));
}

}  // namespace

absl::Status OpenFailure(const fs::path& path, int error) {
  const absl::StatusCode code =
      error == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kFailedPrecondition;
  return InFile(
      path, {code, std::generic_category().message(error) + (error == EACCES ? Remedy(path) : "")});
}

}  // namespace yoke
