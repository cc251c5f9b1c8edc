#include "coordinator/hub/headers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <future>
#include <mutex>
#include <set>
#include <utility>

#include "absl/strings/str_replace.h"
#include "common/base/arithmetic.h"
#include "common/files/gguf.h"
#include "common/files/mapped_file.h"
#include "common/files/safetensors.h"
#include "coordinator/hub/http.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A GGUF header does not state its length. That of a later part has a few KiB, and one with a
// tokenizer about 10 MiB.
constexpr int64_t kFirstBytes = int64_t{32} * 1024;
constexpr int64_t kMostStepBytes = 4 * kMib;
constexpr size_t kConnections = 8;

absl::Status CannotCopy(const fs::path& path, std::error_code error) {
  return absl::FailedPreconditionError("cannot write " + path.string() + ": " + error.message() +
                                       " (TMPDIR moves it)");
}

absl::StatusOr<std::string> FetchRange(HttpRequest request, int64_t begin, int64_t end) {
  std::string bytes;
  request.offset_bytes = begin;
  request.end_bytes = end;
  request.on_data = [&](std::string_view data) {
    bytes += data;
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(HttpGetUntil(request, end));
  return bytes;
}

absl::Status WriteAt(const fs::path& path, int64_t offset_bytes, std::string_view bytes) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  if (file.seekp(offset_bytes) << bytes << std::flush) return absl::OkStatus();
  return CannotCopy(path, {errno, std::generic_category()});
}

// These few values are settings in all but name, and zeros in their place would be refused.
absl::Status FetchRopeTable(const HttpRequest& request, const fs::path& path) {
  const absl::StatusOr<MappedFile> file = MappedFile::Open(path);
  if (!file.ok()) return absl::OkStatus();
  const absl::StatusOr<GgufContents> contents = ParseGguf(file->bytes());
  if (!contents.ok()) return absl::OkStatus();
  const auto table = contents->tensors.find("rope_freqs.weight");
  if (table == contents->tensors.end()) return absl::OkStatus();
  const int64_t begin = table->second.bytes.data() - file->bytes().data();
  const int64_t end = begin + std::min<int64_t>(std::ssize(table->second.bytes), kFirstBytes);
  ASSIGN_OR_RETURN(const std::string values, FetchRange(request, begin, end));
  return WriteAt(path, begin, values);
}

absl::Status FetchHeader(const HeaderRequest& file, HttpRequest request) {
  request.url = file.url;
  const bool is_gguf = file.destination.extension() == ".gguf";
  const auto lacks_header = is_gguf ? EndsWithinGgufHeader : EndsWithinSafetensorsHeader;
  std::string start;
  while (std::ssize(start) < file.size_bytes && lacks_header(std::as_bytes(std::span(start)))) {
    const int64_t have = std::ssize(start);
    const int64_t end = have + std::clamp(3 * have, kFirstBytes, kMostStepBytes);
    ASSIGN_OR_RETURN(const std::string more,
                     FetchRange(request, have, std::min(end, file.size_bytes)));
    start += more;
  }
  std::ofstream(file.destination).close();
  std::error_code error;
  resize_file(file.destination, file.size_bytes, error);
  if (error) return CannotCopy(file.destination, error);
  RETURN_IF_ERROR(WriteAt(file.destination, 0, start));
  return is_gguf ? FetchRopeTable(request, file.destination) : absl::OkStatus();
}

}  // namespace

HeaderFolder::~HeaderFolder() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

absl::StatusOr<fs::path> HeaderFolder::Place(const std::string& repository,
                                             const std::string& name) {
  std::error_code error;
  if (path_.empty()) {
    std::string path = fs::temp_directory_path(error) / "yoke-headers-XXXXXX";
    if (error) return CannotCopy("a temporary folder", error);
    if (mkdtemp(path.data()) == nullptr) return CannotCopy(path, {errno, std::generic_category()});
    path_ = path;
  }
  fs::path file = fs::path(path_) / repository / name;
  create_directories(file.parent_path(), error);
  if (error) return CannotCopy(file, error);
  return file;
}

std::string HeaderFolder::Tidy(std::string_view message) const {
  const std::string text(message);
  return path_.empty() ? text : absl::StrReplaceAll(text, {{path_ + "/", ""}});
}

absl::Status HeaderFolder::Tidy(const absl::Status& status) const {
  return {status.code(), Tidy(std::string(status.message()))};
}

std::vector<absl::Status> FetchHeaders(std::span<const HeaderRequest> requests,
                                       const HubOptions& options) {
  // The callbacks of `options` are for this thread alone, so it relays for the others.
  std::atomic<bool> is_cancelled = false;
  std::mutex mutex;
  std::set<std::string> notices;
  const HttpRequest common = {.token = options.token,
                              .cancelled = [&] { return is_cancelled.load(); },
                              .on_notice =
                                  [&](const std::string& notice) {
                                    const std::lock_guard lock(mutex);
                                    notices.insert(notice);
                                  }};
  const auto relay = [&] {
    if (!CheckCancelled(options.cancelled).ok()) is_cancelled = true;
    const std::lock_guard lock(mutex);
    for (const std::string& notice : std::exchange(notices, {})) {
      if (options.on_notice) options.on_notice(notice);
    }
  };

  std::vector<absl::Status> results(requests.size());
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> connections(std::min(kConnections, requests.size()));
  for (std::future<void>& connection : connections) {
    connection = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < requests.size(); i = next++) {
        results[i] = FetchHeader(requests[i], common);
        std::error_code ignored;
        if (!results[i].ok()) remove(requests[i].destination, ignored);
      }
    });
  }
  for (const std::future<void>& connection : connections) {
    while (connection.wait_for(50ms) != std::future_status::ready) relay();
  }
  relay();
  return results;
}

}  // namespace yoke::hub
