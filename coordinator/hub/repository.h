// One commit of a repository on the hub, and the ways to bring its files to this machine.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/hub/cache.h"
#include "coordinator/hub/headers.h"
#include "coordinator/hub/hub.h"
#include "coordinator/hub/listing.h"

namespace yoke::hub {

inline constexpr char kAccessAdvice[] =
    "if it is private or gated, set HF_TOKEN to a token that has access";

// All arguments must outlive it. Every file name that it is given must be in the listing.
class Repository {
 public:
  using Names = std::vector<std::string>;

  Repository(const std::string& name, const Listing& listing, const Cache& cache,
             const HubOptions& options)
      : name_(name), listing_(listing), cache_(cache), options_(options) {}

  std::set<std::string> Files() const;
  int64_t SizeOf(const Names& names) const;
  bool AreCached(const Names& names) const;

  // Puts the files into the commit's snapshot in the cache. `report` may be null.
  absl::Status Fetch(Names names, const std::function<void(const DownloadProgress&)>& report) const;

  // Puts the files into `folder`: header-only copies of weights that are not cached, and links to
  // the cache for all else. Returns the failures, by name.
  std::map<std::string, absl::Status> Preview(const Names& names, HeaderFolder& folder) const;

 private:
  std::string UrlOf(const std::string& name) const;
  absl::Status CheckSpace(int64_t needed_bytes) const;
  absl::Status LinkToCache(const std::string& name, const std::filesystem::path& link) const;

  const std::string& name_;
  const Listing& listing_;
  const Cache& cache_;
  const HubOptions& options_;
};

}  // namespace yoke::hub
