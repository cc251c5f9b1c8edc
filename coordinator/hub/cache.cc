#include "coordinator/hub/cache.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_replace.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;

std::string FolderName(const std::string& repository) {
  return "models--" + absl::StrReplaceAll(repository, {{"/", "--"}});
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  create_directories(path, error);
  return error ? CannotWrite(path, error) : absl::OkStatus();
}

// `write(draft, error)` makes a file, which then takes the place of `path` in one step.
template <typename Writer>
absl::Status Replace(const fs::path& path, const Writer& write) {
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  const fs::path draft = path.string() + "." + std::to_string(gettid());
  std::error_code error;
  remove(draft, error);
  write(draft, error);
  if (!error) rename(draft, path, error);
  return error ? CannotWrite(path, error) : absl::OkStatus();
}

}  // namespace

absl::Status CannotWrite(const fs::path& path, std::error_code error) {
  const bool full = error.value() == ENOSPC || error.value() == EDQUOT;
  return {full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kFailedPrecondition,
          "cannot write " + path.string() + ": " + error.message() + " (HF_HOME moves the cache)"};
}

Cache::Cache(const Path& root, const std::string& repository)
    : folder_(root / FolderName(repository)), locks_(root / ".locks" / FolderName(repository)) {}

std::string Cache::Main() const {
  std::string commit;
  std::ifstream(folder_ / "refs/main") >> commit;
  return commit;
}

std::vector<std::string> Cache::Commits() const {
  std::error_code ignored;
  std::vector<std::string> commits;
  for (fs::directory_iterator it(folder_ / "snapshots", ignored); it != end(it);
       it.increment(ignored)) {
    commits.push_back(it->path().filename());
  }
  const std::string main = Main();
  std::ranges::sort(commits, std::greater(), [&](const std::string& commit) {
    return std::pair(commit == main, last_write_time(snapshot(commit), ignored));
  });
  return commits;
}

std::set<std::string> Cache::Files(const std::string& commit) const {
  std::error_code ignored;
  std::set<std::string> names;
  const Path root = snapshot(commit);
  for (fs::recursive_directory_iterator it(root, ignored); it != end(it); it.increment(ignored)) {
    if (it->is_regular_file(ignored)) names.insert(it->path().lexically_relative(root));
  }
  return names;
}

absl::Status Cache::Prepare() const {
  RETURN_IF_ERROR(MakeFolder(folder_ / "blobs"));
  return MakeFolder(locks_);
}

absl::Status Cache::Link(const std::string& commit, const std::string& name,
                         const std::string& digest) const {
  const Path link = snapshot(commit) / name;
  return Replace(link, [&](const Path& draft, std::error_code& error) {
    create_symlink(blob(digest).lexically_relative(link.parent_path()), draft, error);
  });
}

absl::Status Cache::SetMain(const std::string& commit) const {
  if (Main() == commit) return absl::OkStatus();
  return Replace(folder_ / "refs/main", [&](const Path& draft, std::error_code& error) {
    if (!(std::ofstream(draft) << commit << std::flush))
      error.assign(errno, std::generic_category());
  });
}

}  // namespace yoke::hub
