// GET requests.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/status.h"

namespace yoke::hub {

struct HttpRequest {
  std::string url;
  std::string token;  // Never follows a redirect to another host, port or scheme.
  // For a file, since some mirrors serve those only by range. What precedes this is not passed on,
  // even if the server sends it.
  std::optional<int64_t> offset_bytes;
  std::optional<int64_t> end_bytes;  // Likewise for what follows this. Only with an offset.
  std::function<absl::Status(std::string_view)> on_data;  // A failure ends the request.
  std::function<bool()> cancelled;                        // Optional.
  std::function<void(const std::string&)> on_notice;      // Optional.
  bool waits_for_rate_limit = true;
};

// Returns the address of the next page, or an empty string. Fails with NotFound, PermissionDenied,
// Cancelled, ResourceExhausted (a rate limit that lasts), what `on_data` failed with, or else
// Unavailable.
absl::StatusOr<std::string> HttpGet(const HttpRequest& request);

// Gets a file from the request's offset until byte `until_bytes`. Goes on from where a connection
// broke, for as long as that makes progress. Unavailable means that some bytes are still missing.
absl::Status HttpGetUntil(HttpRequest request, int64_t until_bytes);

// `cancelled` may be empty.
absl::Status CheckCancelled(const std::function<bool()>& cancelled);

// Escapes all but the slashes.
std::string EscapeUrlPath(std::string_view path);

}  // namespace yoke::hub
