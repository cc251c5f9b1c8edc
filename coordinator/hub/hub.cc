#include "coordinator/hub/hub.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/files/errors.h"
#include "common/files/open_failure.h"
#include "coordinator/hub/cache.h"
#include "coordinator/hub/gguf_names.h"
#include "coordinator/hub/http.h"
#include "coordinator/hub/repository.h"
#include "coordinator/hub/selection.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;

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

using Names = hub::Repository::Names;
using Failures = std::map<std::string, absl::Status>;
using Bring = std::function<absl::Status(const Names&)>;

absl::Status FirstFailure(const Failures& failures, const Names& files) {
  for (const std::string& name : files) {
    if (failures.contains(name)) return failures.at(name);
  }
  return absl::OkStatus();
}

// In the hub's own units.
std::string FormatSize(int64_t bytes) {
  const double megabytes = static_cast<double>(bytes) / 1e6;
  return megabytes < 1000 ? absl::StrFormat("%.1f MB", megabytes)
                          : absl::StrFormat("%.1f GB", megabytes / 1000);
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
                           failure.message(), hub::kAccessAdvice);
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

  absl::StatusOr<std::string> Download(const hub::Listing& listing) {
    const hub::Repository repository(name_.repository, listing, cache_, options_);
    const auto fetch_one = [&](const std::string& name) -> absl::StatusOr<std::string> {
      RETURN_IF_ERROR(repository.Fetch({name}, nullptr));
      return PathOf(listing.commit, name);
    };
    const absl::StatusOr<hub::Selection> selection = Select(repository.Files(), fetch_one);
    const bool is_cached = selection.ok() && repository.AreCached(selection->files);
    // A start from the cache does not wait for the other choices' headers.
    const std::string choices =
        is_cached && options_.headers_only == nullptr ? "" : DescribeChoices(repository);
    RETURN_IF_ERROR(hub::CheckCancelled(options_.cancelled));
    if (!selection.ok()) {
      return absl::Status(selection.status().code(),
                          std::string(selection.status().message()) + choices);
    }
    Tell(selection->notice + choices);
    if (selection->entry.empty() && options_.check_config) {
      ASSIGN_OR_RETURN(const std::string config, fetch_one("config.json"));
      RETURN_IF_ERROR(options_.check_config(config));
    }

    const bool previews = options_.headers_only != nullptr && !HasAll(repository, *selection);
    const Bring bring = [&](const Names& files) {
      return previews ? Preview(repository, files) : repository.Fetch(files, options_.on_progress);
    };
    if (!previews && !is_cached) RETURN_IF_ERROR(CheckHeaders(repository, *selection));
    RETURN_IF_ERROR(bring(selection->files));
    // A cache that is complete but read-only still serves.
    if (!previews) cache_.SetMain(listing.commit).IgnoreError();
    RETURN_IF_ERROR(BringCompanions(repository, *selection, bring));
    return previews ? PreviewOf(selection->entry) : PathOf(listing.commit, selection->entry);
  }

  Names CompanionOf(const hub::Repository& repository, const hub::Selection& selection,
                    Companion kind) const {
    if (selection.entry.empty() || options_.wants_only) return {};
    return hub::SelectCompanion(repository.Files(), selection.entry, kind);
  }

  bool HasAll(const hub::Repository& repository, const hub::Selection& selection) const {
    return repository.AreCached(selection.files) &&
           std::ranges::all_of(options_.companions, [&](Companion kind) {
             return repository.AreCached(CompanionOf(repository, selection, kind));
           });
  }

  absl::Status BringCompanions(const hub::Repository& repository, const hub::Selection& selection,
                               const Bring& bring) const {
    for (const Companion kind : options_.companions) {
      absl::Status status = bring(CompanionOf(repository, selection, kind));
      if (absl::IsCancelled(status)) return status;
      if (status.ok()) continue;
      Tell(absl::StrFormat("going on without the %s file: %s", NameOf(kind), status.message()));
    }
    return absl::OkStatus();
  }

  absl::Status Preview(const hub::Repository& repository, const Names& files) {
    return FirstFailure(repository.Preview(files, headers_), files);
  }

  absl::StatusOr<std::string> PreviewOf(const std::string& entry) {
    ASSIGN_OR_RETURN(const fs::path path, headers_.Place(name_.repository, entry));
    return (entry.empty() ? path.parent_path() : path).string();
  }

  absl::Status CheckHeaders(const hub::Repository& repository, const hub::Selection& selection) {
    if (!options_.check_headers || options_.wants_only) return absl::OkStatus();
    absl::Status status = Preview(repository, selection.files);
    // The download needs no temporary folder, so the lack of one must not stop it.
    if (absl::IsFailedPrecondition(status)) return absl::OkStatus();
    RETURN_IF_ERROR(status);
    ASSIGN_OR_RETURN(const std::string path, PreviewOf(selection.entry));
    return headers_.Tidy(options_.check_headers(path));
  }

  // A line for each, by size, if the name leaves a choice.
  std::string DescribeChoices(const hub::Repository& repository) {
    if (!name_.quant.empty() || options_.wants_only || !options_.describe) return "";
    std::vector<hub::Quantisation> choices = hub::ListQuantisations(repository.Files());
    if (choices.size() < 2) return "";
    std::ranges::stable_sort(choices, {},
                             [&](const auto& choice) { return repository.SizeOf(choice.files); });
    Tell(absl::StrFormat("reading the headers of %d quantisations", choices.size()));
    Names files;
    size_t width = 0;
    for (const hub::Quantisation& choice : choices) {
      files.insert(files.end(), choice.files.begin(), choice.files.end());
      width = std::max(width, choice.name.size());
    }
    const Failures failures = repository.Preview(files, headers_);
    std::string lines;
    for (const auto& [name, parts] : choices) {
      if (!hub::CheckCancelled(options_.cancelled).ok()) break;
      const absl::Status status = FirstFailure(failures, parts);
      const std::string line = status.ok() ? options_.describe(PreviewOf(parts[0]).value_or(""))
                                           : std::string(status.message());
      absl::StrAppendFormat(&lines, "\n  %-*s %10s  %s", static_cast<int>(width), name,
                            FormatSize(repository.SizeOf(parts)), headers_.Tidy(line));
    }
    return lines;
  }

  HubName name_;
  const HubOptions& options_;
  hub::Cache cache_;
  hub::HeaderFolder own_headers_;
  hub::HeaderFolder& headers_ =
      options_.headers_only != nullptr ? *options_.headers_only : own_headers_;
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
  for (const auto& other : hub::FindGgufModels(names)) {
    paths.models.push_back(hub::PartName(other, 1));
  }
  return paths;
}

}  // namespace yoke
