// The secret that a cluster's hosts share, in the form that TLS can prove.
#pragma once

#include <string>

#include "common/base/status.h"

namespace yoke {

// The name in every cluster's certificate, whatever the hosts are called.
inline constexpr char kClusterTlsName[] = "yoke-cluster";

// Every host derives the same key pair and self-signed certificate from the secret, presents it,
// and trusts no other. Mutual TLS then proves the secret in both directions without sending it, and
// its nonces defeat a replay. Both are in PEM form.
struct ClusterKey {
  std::string certificate;
  std::string private_key;
};

// Reads `path` once, so it may be a pipe. White space around the secret does not count. A failure
// never quotes it.
absl::StatusOr<ClusterKey> ReadClusterKey(const std::string& path);

}  // namespace yoke
