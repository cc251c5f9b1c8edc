// What a repository on the hub holds.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "common/base/status.h"
#include "coordinator/hub/hub.h"

namespace yoke::hub {

struct RemoteFile {
  // In hexadecimal: the SHA-256 of a large file, or else Git's SHA-1. It names the file's blob.
  // Empty where the hub withholds it, as it does for a gated repository.
  std::string digest;
  int64_t size_bytes = 0;
};

// Every name here is safe to use in a path, whatever the server sent.
struct Listing {
  std::string commit;
  std::map<std::string, RemoteFile> files;
};

// Lists the main branch. Fails as HttpGet does.
absl::StatusOr<Listing> FetchListing(const std::string& repository, const HubOptions& options,
                                     bool waits_for_rate_limit);

}  // namespace yoke::hub
