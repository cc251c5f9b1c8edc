// Brings one file into the cache.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "common/base/status.h"
#include "coordinator/hub/cache.h"
#include "coordinator/hub/hub.h"
#include "coordinator/hub/listing.h"

namespace yoke::hub {

// The size of the blob, or else of what an interrupted download left of it.
int64_t BytesPresent(const RemoteFile& file, const Cache& cache);
bool HasBlob(const RemoteFile& file, const Cache& cache);

// Waits for any other program that is fetching the same blob, goes on from what is present, and
// retries a broken connection. The blob appears only once its digest is right. `on_bytes` is told
// how much is present.
absl::Status DownloadBlob(const std::string& url, const RemoteFile& file, const Cache& cache,
                          const HubOptions& options, const std::function<void(int64_t)>& on_bytes);

}  // namespace yoke::hub
