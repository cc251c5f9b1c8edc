// Turns the MODEL argument into files on this machine, downloading them if it names a repository.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace yoke {

namespace hub {
class HeaderFolder;
}

struct DownloadProgress {
  std::string file;        // The one now arriving, as the repository names it.
  int64_t done_bytes = 0;  // Over all the files that the cache lacked, resumed bytes included.
  int64_t total_bytes = 0;
};

// A file that goes with a GGUF model: its vision encoder, or its head for drafting.
enum class Companion : uint8_t { kMmproj, kMtp };

// Of such files, and of the option that names one.
inline std::string NameOf(Companion kind) { return kind == Companion::kMmproj ? "mmproj" : "mtp"; }

struct HubOptions {
  // Reads what huggingface_hub reads: HF_ENDPOINT, HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME, HF_TOKEN,
  // HF_TOKEN_PATH or the token file, and HF_HUB_OFFLINE.
  static HubOptions FromEnvironment();

  std::string endpoint;
  std::string cache_folder;
  std::string token;  // Sent to the endpoint only, and never to a host that it redirects to.
  bool offline = false;
  // Fetched with the model where the repository has them. Failing to is only a notice.
  std::vector<Companion> companions;
  std::optional<Companion> wants_only;  // In place of the model.
  // If set, no weights are downloaded. Unless the cache has them all, the result lies in this
  // folder and is a header-only copy (headers.h).
  hub::HeaderFolder* headers_only = nullptr;

  // All optional, and called on the caller's thread.
  std::function<void(const DownloadProgress&)> on_progress;  // Often; last with done == total.
  std::function<void(const std::string&)> on_notice;  // A line for the user, such as a choice made.
  std::function<bool()> cancelled;                    // Asked at least once a second.
  // Gets the path of a checkpoint's config.json before its weights are fetched, and may refuse it.
  std::function<absl::Status(const std::string&)> check_config;
  // Likewise gets the path of the model's header-only copy.
  std::function<absl::Status(const std::string&)> check_headers;
  // Gets such a path for each quantisation of a name that has none, and returns its line in the
  // list of the choices.
  std::function<std::string(const std::string&)> describe;
};

// Returns the path of a GGUF file or of a Hugging Face folder. `model` is a path that exists, which
// is returned as it is, or `owner/repo`, or `owner/repo:QUANT`, with or without `hf.co/` before it.
// Downloads go into the cache that huggingface_hub uses; an interrupted one resumes, and a complete
// one serves when the hub cannot be reached. Fails with NotFound, PermissionDenied, Unavailable,
// DataLoss, ResourceExhausted (the disk, or a rate limit) or FailedPrecondition (the disk), or
// Cancelled, in words for the user.
absl::StatusOr<std::string> ResolveModel(const std::string& model, const HubOptions& options);

// The paths of such files beside the GGUF file at `path`, best first by their names.
struct CompanionPaths {
  std::vector<std::string> likely;
  std::vector<std::string> foreign;  // Their names are more like another model's.
  std::vector<std::string> models;   // All that lie beside it, and itself.
};
CompanionPaths FilesBeside(const std::string& path, Companion kind);

}  // namespace yoke
