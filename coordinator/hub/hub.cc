#include "coordinator/hub/hub.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "common/files/open_failure.h"
#include "coordinator/hub/cache.h"
#include "coordinator/hub/download.h"
#include "coordinator/hub/gguf_names.h"
#include "coordinator/hub/http.h"
#include "coordinator/hub/listing.h"
#include "coordinator/hub/selection.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;

constexpr char kAccessAdvice[] =
    "if it is private or gated, set HF_TOKEN to a token that has access";

struct HubName {
  std::string repository;
  std::string quant;
};

bool IsNamePart(const std::string& part) {
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("-_.", c); };
  return !part.empty() && part[0] != '.' && !absl::StrContains(part, "--") &&
         std::ranges::all_of(part, allowed);
}

std::optional<HubName> ParseHubName(absl::string_view model) {
  // As Ollama and a browser spell it.
  for (const char* host :
       {"hf.co/", "huggingface.co/", "https://hf.co/", "https://huggingface.co/"}) {
    absl::ConsumePrefix(&model, host);
  }
  if (!absl::StrContains(model, ':') &&
      (absl::EndsWith(model, ".gguf") || absl::EndsWith(model, ".safetensors"))) {
    return std::nullopt;
  }
  const std::pair<std::string, std::string> halves = absl::StrSplit(model, absl::MaxSplits(':', 1));
  const std::vector<std::string> parts = absl::StrSplit(halves.first, '/');
  if (parts.size() != 2 || !std::ranges::all_of(parts, IsNamePart)) return std::nullopt;
  return HubName{halves.first, halves.second};
}

class Resolver {
 public:
  Resolver(HubName name, const HubOptions& options)
      : name_(std::move(name)), options_(options), cache_(options.cache_folder, name_.repository) {}

  absl::StatusOr<std::string> Resolve() {
    if (options_.offline) {
      if (const auto cached = FindCached()) return Use(*cached);
      return absl::NotFoundError("no such file or folder, and HF_HUB_OFFLINE is set while " +
                                 options_.cache_folder + " holds no complete copy");
    }
    // A start from the cache does not wait for a rate limit to end.
    const absl::StatusOr<hub::Listing> listing =
        hub::FetchListing(name_.repository, options_, /*waits_for_rate_limit=*/!FindCached());
    if (listing.ok()) return Download(*listing);
    if (absl::IsCancelled(listing.status())) return listing.status();
    const std::string problem = Explain(listing.status());
    if (const auto cached = FindCached()) {
      Tell("using the cached copy, as " + problem);
      return Use(*cached);
    }
    if (absl::IsResourceExhausted(listing.status())) return listing.status();
    return absl::Status(listing.status().code(), "no such file or folder, and " + problem);
  }

 private:
  void Tell(const std::string& notice) const {
    if (options_.on_notice && !notice.empty()) options_.on_notice(name_.repository + ": " + notice);
  }

  // The hub does not tell a stranger whether a repository is private or absent.
  std::string Explain(const absl::Status& failure) const {
    if (absl::IsResourceExhausted(failure)) return std::string(failure.message());
    if (absl::IsUnavailable(failure)) {
      return absl::StrFormat("%s cannot be reached (%s)", options_.endpoint, failure.message());
    }
    return absl::StrFormat("%s shows no such repository (%s; %s)", options_.endpoint,
                           failure.message(), kAccessAdvice);
  }

  std::string PathOf(const std::string& commit, const std::string& name) const {
    return name.empty() ? cache_.snapshot(commit) : cache_.snapshot(commit) / name;
  }

  absl::StatusOr<hub::Selection> Select(const std::set<std::string>& names,
                                        const hub::FileSource& source) const {
    return options_.wants_only ? hub::SelectAlone(names, name_.quant, *options_.wants_only)
                               : hub::SelectFiles(names, name_.quant, source);
  }

  struct Cached {
    std::string path, notice;
  };

  std::string Use(const Cached& cached) const {
    Tell(cached.notice);
    return cached.path;
  }

  std::optional<Cached> FindCached() const {
    for (const std::string& commit : cache_.Commits()) {
      const auto selection = Select(cache_.Files(commit),
                                    [&](const std::string& name) { return PathOf(commit, name); });
      if (selection.ok()) return Cached{PathOf(commit, selection->entry), selection->notice};
    }
    return std::nullopt;
  }

  absl::StatusOr<std::string> Download(const hub::Listing& listing) const {
    std::set<std::string> names;
    for (const auto& [name, file] : listing.files) names.insert(name);
    const auto fetch_one = [&](const std::string& name) -> absl::StatusOr<std::string> {
      RETURN_IF_ERROR(Fetch(listing, {name}, nullptr));
      return PathOf(listing.commit, name);
    };
    ASSIGN_OR_RETURN(const hub::Selection selection, Select(names, fetch_one));
    Tell(selection.notice);
    if (selection.entry.empty() && options_.check_config) {
      ASSIGN_OR_RETURN(const std::string config, fetch_one("config.json"));
      RETURN_IF_ERROR(options_.check_config(config));
    }
    RETURN_IF_ERROR(Fetch(listing, selection.files, options_.on_progress));
    // A cache that is complete but read-only still serves.
    cache_.SetMain(listing.commit).IgnoreError();
    if (!selection.entry.empty() && !options_.wants_only) {
      RETURN_IF_ERROR(FetchCompanions(listing, names, selection.entry));
    }
    return PathOf(listing.commit, selection.entry);
  }

  absl::Status FetchCompanions(const hub::Listing& listing, const std::set<std::string>& names,
                               const std::string& entry) const {
    for (const Companion kind : options_.companions) {
      absl::Status status =
          Fetch(listing, hub::SelectCompanion(names, entry, kind), options_.on_progress);
      if (absl::IsCancelled(status)) return status;
      if (status.ok()) continue;
      Tell(absl::StrFormat("going on without the %s file: %s", NameOf(kind), status.message()));
    }
    return absl::OkStatus();
  }

  absl::Status CheckSpace(int64_t needed_bytes) const {
    std::error_code error;
    const uintmax_t free_bytes = fs::space(cache_.blob(""), error).available;
    if (error || std::cmp_less_equal(needed_bytes, free_bytes)) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the download needs %d MiB, but %s has %d MiB free (HF_HOME moves the cache)",
        DivideUp(needed_bytes, kMib), options_.cache_folder, free_bytes / kMib));
  }

  // Puts `names` into the listing's snapshot.
  absl::Status Fetch(const hub::Listing& listing, std::vector<std::string> names,
                     const std::function<void(const DownloadProgress&)>& report) const {
    std::erase_if(names, [&](const std::string& name) {
      std::error_code ignored;
      return std::cmp_equal(file_size(cache_.snapshot(listing.commit) / name, ignored),
                            listing.files.at(name).size_bytes);
    });
    if (names.empty()) return absl::OkStatus();

    DownloadProgress progress;
    int64_t present_bytes = 0;
    for (const std::string& name : names) {
      const hub::RemoteFile& file = listing.files.at(name);
      if (file.digest.empty()) {
        return absl::PermissionDeniedError(name + " has no usable checksum; " + kAccessAdvice);
      }
      progress.total_bytes += file.size_bytes;
      present_bytes += BytesPresent(file, cache_);
    }
    RETURN_IF_ERROR(cache_.Prepare());
    RETURN_IF_ERROR(CheckSpace(progress.total_bytes - present_bytes));

    for (const std::string& name : names) {
      progress.file = name;
      const auto on_bytes = [&, earlier_bytes = progress.done_bytes](int64_t bytes) {
        progress.done_bytes = earlier_bytes + bytes;
        if (report) report(progress);
      };
      RETURN_IF_ERROR(InFile(name, FetchFile(listing, name, on_bytes)));
    }
    return absl::OkStatus();
  }

  absl::Status FetchFile(const hub::Listing& listing, const std::string& name,
                         const std::function<void(int64_t)>& on_bytes) const {
    const hub::RemoteFile& file = listing.files.at(name);
    const std::string url =
        absl::StrFormat("%s/%s/resolve/%s/%s", options_.endpoint, name_.repository, listing.commit,
                        hub::EscapeUrlPath(name));
    absl::Status status = DownloadBlob(url, file, cache_, options_, on_bytes);
    if (absl::IsPermissionDenied(status)) {
      status =
          absl::PermissionDeniedError(absl::StrFormat("%s; %s", status.message(), kAccessAdvice));
    }
    RETURN_IF_ERROR(status);
    on_bytes(file.size_bytes);
    return cache_.Link(listing.commit, name, file.digest);
  }

  HubName name_;
  const HubOptions& options_;
  hub::Cache cache_;
};

}  // namespace

absl::StatusOr<std::string> ResolveModel(const std::string& model, const HubOptions& options) {
  std::error_code error;
  if (fs::exists(model, error)) return model;
  if (error) return OpenFailure(model, error.value());
  std::optional<HubName> name = ParseHubName(model);
  if (!name) return InFile(model, absl::NotFoundError("no such file or folder"));
  return InFile(model, Resolver(*std::move(name), options).Resolve());
}

CompanionPaths FilesBeside(const std::string& path, Companion kind) {
  std::error_code error;
  const hub::GgufModel model = hub::ModelOf(fs::absolute(path, error).lexically_normal());
  std::set<std::string> names;
  for (const std::string& folder : hub::FoldersBeside(model)) {
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      names.insert(entry->path());
    }
  }
  const hub::Companions files = hub::CompanionsOf(model, names, kind);
  CompanionPaths paths;
  for (const auto& file : files.likely) paths.likely.push_back(hub::PartName(file, 1));
  for (const auto& file : files.foreign) paths.foreign.push_back(hub::PartName(file, 1));
  return paths;
}

}  // namespace yoke
