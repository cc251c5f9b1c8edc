// GET requests.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "common/status.h"

namespace yoke::hub {

struct HttpRequest {
  std::string url;
  std::string token;         // Never follows a redirect to another host, port or scheme.
  int64_t offset_bytes = 0;  // What precedes this is not passed on, even if the server sends it.
  std::function<absl::Status(std::string_view)> on_data;  // A failure ends the request.
  std::function<bool()> cancelled;                        // Optional.
};

// Returns the address of the next page, or an empty string. Fails with NotFound, PermissionDenied,
// Cancelled, what `on_data` failed with, or else Unavailable.
absl::StatusOr<std::string> HttpGet(const HttpRequest& request);

// Escapes all but the slashes.
std::string EscapeUrlPath(std::string_view path);

}  // namespace yoke::hub
