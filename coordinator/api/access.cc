#include "coordinator/api/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/files/errors.h"
#include "common/files/small_file.h"

namespace yoke {
namespace {

constexpr int64_t kMostKeyFileBytes = 4096;

// The time taken tells nothing of the key but its length.
bool IsKey(std::string_view given, const std::string& key) {
  return given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
}

// Whoever owns any other name can point it at this server, and so make a page of theirs its origin.
bool NoStrangerOwns(std::string_view host_and_port) {
  if (host_and_port.starts_with('[')) return true;
  const std::string host =
      absl::AsciiStrToLower(std::string(host_and_port.substr(0, host_and_port.find(':'))));
  in_addr address{};
  return host == "localhost" || inet_pton(AF_INET, host.c_str(), &address) == 1;
}

}  // namespace

Access Access::WithKey(std::string key) {
  YOKE_CHECK(!key.empty());
  Access access;
  access.key_ = std::move(key);
  return access;
}

Access Access::WithoutAuth() {
  Access access;
  access.is_open_ = true;
  return access;
}

absl::Status Access::AllowOrigin(const std::string& origin) {
  if (origin == "*" && key_.empty()) {
    return Invalid(
        "--cors-origin * would let any web page use the model, so it needs a key "
        "(--api-key-file)");
  }
  // An address that is copied from a browser's bar ends in a slash, but an Origin header does not.
  std::string normal = absl::AsciiStrToLower(absl::StripSuffix(origin, "/"));
  const size_t scheme_end = normal.find("://");
  if (origin != "*" &&
      (scheme_end == 0 || scheme_end == std::string::npos || scheme_end + 3 == normal.size() ||
       normal.find_first_of("/*?#@ ", scheme_end + 3) != std::string::npos)) {
    return Invalid("--cors-origin needs SCHEME://HOST or SCHEME://HOST:PORT, but got \"%s\"",
                   origin);
  }
  if ((normal.starts_with("http:") && normal.ends_with(":80")) ||
      (normal.starts_with("https:") && normal.ends_with(":443"))) {
    normal.erase(normal.rfind(':'));
  }
  origins_.insert(std::move(normal));
  return absl::OkStatus();
}

bool Access::AllowsOrigin(std::string_view origin) const {
  return !origin.empty() &&
         (origins_.contains("*") || origins_.contains(absl::AsciiStrToLower(std::string(origin))));
}

absl::Status Access::CheckListener(const std::string& address, const std::string& option) const {
  const bool is_loopback = address.starts_with("127.") || address.starts_with("[::1]") ||
                           address.starts_with("[::ffff:127.");
  if (is_loopback || is_open_ || !key_.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s %s is open to other machines, so it needs a key (--api-key-file), or else --no-auth",
      option, address.substr(0, address.rfind(':'))));
}

absl::Status Access::CheckKey(std::string_view authorization, std::string_view x_api_key) const {
  if (key_.empty() || IsKey(x_api_key, key_)) return absl::OkStatus();
  constexpr absl::string_view kScheme = "Bearer ";
  if (absl::EqualsIgnoreCase(std::string(authorization.substr(0, kScheme.size())), kScheme) &&
      IsKey(authorization.substr(kScheme.size()), key_)) {
    return absl::OkStatus();
  }
  return absl::UnauthenticatedError(
      authorization.empty() && x_api_key.empty()
          ? "this server needs its API key, as in \"Authorization: Bearer KEY\""
          : "the API key is wrong");
}

absl::Status Access::CheckProvenance(const Provenance& provenance) const {
  const auto& [host, origin, fetch_site] = provenance;
  if (!key_.empty() || AllowsOrigin(origin)) return absl::OkStatus();
  const bool is_other_origin = !origin.empty() && !origin.ends_with("://" + std::string(host));
  if (is_other_origin || fetch_site == "cross-site" || fetch_site == "same-site") {
    return absl::PermissionDeniedError(
        "a server without an API key refuses web pages of other origins, unless --cors-origin "
        "names them");
  }
  if (host.empty() || NoStrangerOwns(host) || (is_open_ && origin.empty())) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrFormat(
      "a server without an API key must be addressed as localhost or by its IP address; start it "
      "with --api-key-file%s",
      is_open_ ? "" : " or --no-auth"));
}

absl::StatusOr<std::string> ReadKeyFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path, kMostKeyFileBytes));
  std::string key(absl::StripAsciiWhitespace(text));
  if (key.empty() || !std::ranges::all_of(key, absl::ascii_isgraph)) {
    return InFile(path, Invalid("an API key must be one word of printable ASCII characters"));
  }
  return key;
}

}  // namespace yoke
