// Header-only copies of weight files: sparse files of the full size, whose weights are a hole. They
// open, check and plan as the real files do, for a download of a few MB.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/hub/hub.h"

namespace yoke::hub {

// A temporary folder for such copies. It is made on first use, and removed with this object.
class HeaderFolder {
 public:
  HeaderFolder() = default;
  HeaderFolder(const HeaderFolder&) = delete;
  HeaderFolder& operator=(const HeaderFolder&) = delete;
  ~HeaderFolder();

  // Where a repository's file goes. The folders above it exist.
  absl::StatusOr<std::filesystem::path> Place(const std::string& repository,
                                              const std::string& name);

  // Shortens the paths in a message to owner/repo/NAME.
  std::string Tidy(std::string_view message) const;
  absl::Status Tidy(const absl::Status& status) const;

 private:
  std::string path_;
};

struct HeaderRequest {
  std::string url;
  int64_t size_bytes = 0;
  std::filesystem::path destination;  // Ends in .gguf or .safetensors.
};

// Makes the copies, several at a time, and returns each one's result. One that fails leaves no
// file. A corrupt header is no failure here, but shows when the copy is opened.
std::vector<absl::Status> FetchHeaders(std::span<const HeaderRequest> requests,
                                       const HubOptions& options);

}  // namespace yoke::hub
