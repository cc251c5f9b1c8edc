#include "coordinator/hub/listing.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "coordinator/hub/http.h"

namespace yoke::hub {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxPageBytes = size_t{32} << 20;
constexpr int kMaxPages = 100;
constexpr int64_t kMaxFileBytes = int64_t{1} << 44;

absl::Status Garbled() { return absl::UnavailableError("the server's answer is not a listing"); }

bool IsHex(const std::string& text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool IsSafePath(const std::string& path) {
  for (const absl::string_view part : absl::StrSplit(path, '/')) {
    if (part.empty() || part == "." || part == "..") return false;
  }
  return std::ranges::none_of(path, absl::ascii_iscntrl);
}

// Replaces the request's address with that of the next page, if there is one.
absl::StatusOr<Json> FetchPage(HttpRequest& request) {
  std::string body;
  request.on_data = [&](std::string_view data) {
    body += data;
    return body.size() > kMaxPageBytes ? Garbled() : absl::OkStatus();
  };
  ASSIGN_OR_RETURN(request.url, HttpGet(request));
  return Json::parse(body);
}

void AddFile(const Json& entry, Listing& listing) {
  const auto path = entry.at("path").get<std::string>();
  if (entry.at("type") != "file" || !IsSafePath(path)) return;
  const bool large = entry.contains("lfs");
  const Json& details = large ? entry.at("lfs") : entry;
  RemoteFile file = {details.at("oid").get<std::string>(), details.at("size").get<int64_t>()};
  if (!IsHex(file.digest, large ? 64 : 40)) file.digest.clear();
  if (file.size_bytes >= 0 && file.size_bytes <= kMaxFileBytes) listing.files[path] = file;
}

}  // namespace

absl::StatusOr<Listing> FetchListing(const std::string& repository, const HubOptions& options,
                                     bool waits_for_rate_limit) try {
  const std::string api = options.endpoint + "/api/models/" + repository;
  HttpRequest request = {.url = api + "/revision/main",
                         .token = options.token,
                         .cancelled = options.cancelled,
                         .on_notice = options.on_notice,
                         .waits_for_rate_limit = waits_for_rate_limit};
  ASSIGN_OR_RETURN(const Json revision, FetchPage(request));
  Listing listing{.commit = revision.at("sha").get<std::string>()};
  if (!IsHex(listing.commit, 40)) return Garbled();

  const std::string tree = api + "/tree/" + listing.commit;
  std::string& url = request.url;
  url = tree + "?recursive=true";
  for (int pages = 0; pages < kMaxPages; ++pages) {
    ASSIGN_OR_RETURN(const Json entries, FetchPage(request));
    for (const Json& entry : entries) AddFile(entry, listing);
    const size_t query = url.find('?');
    if (query == std::string::npos) return listing;
    // Only the cursor is taken, since a mirror's link may name another host.
    url.replace(0, query, tree);
  }
  return Garbled();
} catch (const Json::exception&) {
  return Garbled();
}

}  // namespace yoke::hub
