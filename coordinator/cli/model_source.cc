#include "coordinator/cli/model_source.h"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/model/draft_head.h"
#include "common/model/family.h"
#include "coordinator/cli/console.h"

namespace yoke {
namespace {

absl::StatusOr<std::string> Fetch(const std::string& name, const HubOptions& hub) {
  absl::StatusOr<std::string> path = ResolveModel(name, hub);
  ClearProgress();
  return path;
}

absl::StatusOr<std::string> FetchAlone(const std::string& name, HubOptions hub, Companion kind) {
  hub.wants_only = kind;
  return Fetch(name, hub);
}

void WarnOfForeign(const std::string& path, Companion kind) {
  Warn(absl::StrCat(path, " is not used, since its owner seems to be another model; --",
                    NameOf(kind), " or --add-", NameOf(kind), " takes it"));
}

// The converter writes the checkpoint's name into a model and its companions alike.
std::string CheckpointOf(const ModelFiles& files) {
  return files.metadata.Text("general.name").value_or("");
}

std::string CheckpointAt(const std::string& path) {
  const absl::StatusOr<ModelFiles> files = OpenModelFiles(path);
  return files.ok() ? CheckpointOf(*files) : "";
}

// Two models' companions can have the same shapes. A file is foreign if its name says so, if
// another of the server's models names it, or if it comes from the checkpoint of another model
// beside it. A checkpoint that merely differs from this model's says nothing, as a fine-tune shares
// its base's encoder.
CompanionPaths CompanionsBeside(const OpenedModel& model, Companion kind,
                                const ModelOptions& options) {
  CompanionPaths paths = FilesBeside(model.path, kind);
  std::erase_if(paths.likely, [&](const std::string& path) {
    const bool is_named = std::ranges::any_of(options.named_files, [&](const std::string& named) {
      std::error_code ignored;
      return std::filesystem::equivalent(named, path, ignored);
    });
    const std::string checkpoint = CheckpointAt(path);
    const bool is_foreign =
        is_named || (!checkpoint.empty() && checkpoint != CheckpointOf(*model.spec.files) &&
                     std::ranges::count(paths.models, checkpoint, CheckpointAt) > 0);
    if (is_foreign) paths.foreign.push_back(path);
    return is_foreign;
  });
  return paths;
}

void WarnOfUnknown(const ModelFiles& files, std::span<const std::string> keys) {
  constexpr size_t kMostNamed = 32;
  if (keys.empty()) return;
  std::string names;
  for (const std::string& key : keys.first(std::min(keys.size(), kMostNamed))) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", Quoted(key));
  }
  Warn(absl::StrCat(files.path.string(),
                    ": Yoke ignores settings that it does not know, so results may differ from the "
                    "model's own: ",
                    names, keys.size() > kMostNamed ? " and more" : ""));
}

std::optional<VisionSpec> VisionBeside(const OpenedModel& model, const ModelOptions& options) {
  if (!model.spec.family->takes_images) return std::nullopt;
  const CompanionPaths paths = CompanionsBeside(model, Companion::kMmproj, options);
  absl::Status failure;
  for (const std::string& path : paths.likely) {
    absl::StatusOr<VisionSpec> vision = OpenVision(path, model.spec);
    if (vision.ok()) return *std::move(vision);
    failure.Update(vision.status());
  }
  if (!failure.ok()) Warn(absl::StrCat("images are off: ", failure.message()));
  for (const std::string& path : paths.foreign) {
    if (OpenVision(path, model.spec).ok()) WarnOfForeign(path, Companion::kMmproj);
  }
  return std::nullopt;
}

void AddHeadBeside(OpenedModel& model, const ModelOptions& options) {
  const CompanionPaths paths = CompanionsBeside(model, Companion::kMtp, options);
  for (const std::string& problem : FindDraftHead(model.spec, paths.likely)) {
    Warn("no draft head from " + problem);
  }
  if (model.spec.draft_head != nullptr) return;
  for (const std::string& path : paths.foreign) {
    ModelSpec trial = model.spec;
    if (AddDraftHeadFile(trial, path).ok()) WarnOfForeign(path, Companion::kMtp);
  }
}

}  // namespace

absl::StatusOr<OpenedModel> FetchAndOpen(const ModelOptions& options, HubOptions hub) {
  const bool drafts = options.plan.speculate != "off" && !options.plan.exact;
  const std::string mtp = drafts ? options.mtp : "off";
  if (options.mmproj == "auto") hub.companions.push_back(Companion::kMmproj);
  if (mtp == "auto") hub.companions.push_back(Companion::kMtp);
  OpenedModel model;
  ASSIGN_OR_RETURN(model.path, Fetch(options.model, hub));
  ASSIGN_OR_RETURN(model.spec, OpenModel(model.path));
  WarnOfUnknown(*model.spec.files, model.spec.unknown_settings);
  if (mtp == "auto") {
    AddHeadBeside(model, options);
  } else if (mtp != "off") {
    ASSIGN_OR_RETURN(const std::string path, FetchAlone(mtp, hub, Companion::kMtp));
    RETURN_IF_ERROR(AddDraftHeadFile(model.spec, path));
  }
  if (options.mmproj == "auto") {
    model.spec.vision = VisionBeside(model, options);
  } else if (options.mmproj != "off") {
    ASSIGN_OR_RETURN(const std::string path, FetchAlone(options.mmproj, hub, Companion::kMmproj));
    ASSIGN_OR_RETURN(model.spec.vision, OpenVision(path, model.spec));
  }
  if (const std::optional<VisionSpec>& vision = model.spec.vision) {
    Log("the vision encoder is " + vision->files->path.string());
    WarnOfUnknown(*vision->files, vision->unknown_settings);
  }
  return model;
}

}  // namespace yoke
