#include "coordinator/hub/repository.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "coordinator/hub/download.h"
#include "coordinator/hub/http.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;

absl::Status AboutFile(const std::string& name, const absl::Status& status) {
  if (!absl::IsPermissionDenied(status)) return InFile(name, status);
  return absl::PermissionDeniedError(
      absl::StrFormat("%s: %s; %s", name, status.message(), kAccessAdvice));
}

}  // namespace

std::set<std::string> Repository::Files() const {
  std::set<std::string> names;
  for (const auto& [name, file] : listing_.files) names.insert(name);
  return names;
}

int64_t Repository::SizeOf(const Names& names) const {
  int64_t bytes = 0;
  for (const std::string& name : names) bytes += listing_.files.at(name).size_bytes;
  return bytes;
}

bool Repository::AreCached(const Names& names) const {
  return std::ranges::all_of(names, [&](const std::string& name) {
    std::error_code ignored;
    return std::cmp_equal(file_size(cache_.snapshot(listing_.commit) / name, ignored),
                          SizeOf({name}));
  });
}

std::string Repository::UrlOf(const std::string& name) const {
  return absl::StrFormat("%s/%s/resolve/%s/%s", options_.endpoint, name_, listing_.commit,
                         EscapeUrlPath(name));
}

absl::Status Repository::CheckSpace(int64_t needed_bytes) const {
  std::error_code error;
  const uintmax_t free_bytes = fs::space(cache_.blob(""), error).available;
  if (error || std::cmp_less_equal(needed_bytes, free_bytes)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the download needs %d MiB, but %s has %d MiB free (HF_HOME moves the cache)",
                      DivideUp(needed_bytes, kMib), options_.cache_folder, free_bytes / kMib));
}

absl::Status Repository::Fetch(Names names,
                               const std::function<void(const DownloadProgress&)>& report) const {
  std::erase_if(names, [&](const std::string& name) { return AreCached({name}); });
  if (names.empty()) return absl::OkStatus();

  DownloadProgress progress = {.total_bytes = SizeOf(names)};
  int64_t present_bytes = 0;
  for (const std::string& name : names) {
    const RemoteFile& file = listing_.files.at(name);
    if (file.digest.empty()) {
      return absl::PermissionDeniedError(name + " has no usable checksum; " + kAccessAdvice);
    }
    present_bytes += BytesPresent(file, cache_);
  }
  RETURN_IF_ERROR(cache_.Prepare());
  RETURN_IF_ERROR(CheckSpace(progress.total_bytes - present_bytes));

  for (const std::string& name : names) {
    const RemoteFile& file = listing_.files.at(name);
    progress.file = name;
    const auto on_bytes = [&, earlier_bytes = progress.done_bytes](int64_t bytes) {
      progress.done_bytes = earlier_bytes + bytes;
      if (report) report(progress);
    };
    RETURN_IF_ERROR(AboutFile(name, DownloadBlob(UrlOf(name), file, cache_, options_, on_bytes)));
    on_bytes(file.size_bytes);
    RETURN_IF_ERROR(InFile(name, cache_.Link(listing_.commit, name, file.digest)));
  }
  return absl::OkStatus();
}

absl::Status Repository::LinkToCache(const std::string& name, const fs::path& link) const {
  RETURN_IF_ERROR(Fetch({name}, nullptr));
  std::error_code error;
  create_symlink(absolute(cache_.snapshot(listing_.commit) / name, error), link, error);
  return error ? CannotWrite(link, error) : absl::OkStatus();
}

std::map<std::string, absl::Status> Repository::Preview(const Names& names,
                                                        HeaderFolder& folder) const {
  std::map<std::string, absl::Status> results;
  Names requested;
  std::vector<HeaderRequest> requests;
  for (const std::string& name : names) {
    const absl::StatusOr<fs::path> path = folder.Place(name_, name);
    results[name] = path.status();
    if (std::error_code ignored; !path.ok() || exists(*path, ignored)) continue;
    const RemoteFile& file = listing_.files.at(name);
    const bool holds_weights = name.ends_with(".gguf") || name.ends_with(".safetensors");
    // An earlier commit may have brought the same bytes.
    if (!holds_weights || AreCached({name}) || (!file.digest.empty() && HasBlob(file, cache_))) {
      results[name] = LinkToCache(name, *path);
    } else {
      requested.push_back(name);
      requests.push_back({UrlOf(name), file.size_bytes, *path});
    }
  }
  const std::vector<absl::Status> fetched = FetchHeaders(requests, options_);
  for (size_t i = 0; i < fetched.size(); ++i) {
    results[requested[i]] = AboutFile(requested[i], fetched[i]);
  }
  std::erase_if(results, [](const auto& result) { return result.second.ok(); });
  return results;
}

}  // namespace yoke::hub
