// Who may call the APIs.
#pragma once

#include <set>
#include <string>
#include <string_view>

#include "common/base/status.h"

namespace yoke {

// The headers by which a browser tells whose page is asking. Each is empty if it was not sent.
struct Provenance {
  std::string_view host;
  std::string_view origin;
  std::string_view fetch_site;
};

// Without a key, only this machine's programs and the server's own page are let in.
class Access {
 public:
  Access() = default;
  static Access WithKey(std::string key);
  // Lets in programs on any machine.
  static Access WithoutAuth();

  // Also lets in the pages of `origin`, as given to --cors-origin. They still need the key, if
  // there is one. "*" stands for all origins, and is refused without a key.
  absl::Status AllowOrigin(const std::string& origin);
  // Takes an Origin header.
  bool AllowsOrigin(std::string_view origin) const;
  bool has_origins() const { return !origins_.empty(); }

  // `address` is in numbers, and was given with `option`.
  absl::Status CheckListener(const std::string& address, const std::string& option) const;

  // These take headers, and fail with Unauthenticated and with PermissionDenied.
  absl::Status CheckKey(std::string_view authorization, std::string_view x_api_key) const;
  absl::Status CheckProvenance(const Provenance& provenance) const;

 private:
  std::string key_;
  bool is_open_ = false;
  std::set<std::string> origins_;  // As browsers write them.
};

// The file's one word. A failure never quotes it.
absl::StatusOr<std::string> ReadKeyFile(const std::string& path);

}  // namespace yoke
