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
  Warn(absl::StrCat(path, " is not used, since its name is more like another model's; --",
                    NameOf(kind), " takes it"));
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

std::optional<VisionSpec> VisionBeside(const OpenedModel& model) {
  if (!model.spec.family->takes_images) return std::nullopt;
  const CompanionPaths paths = FilesBeside(model.path, Companion::kMmproj);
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

void AddHeadBeside(OpenedModel& model) {
  const CompanionPaths paths = FilesBeside(model.path, Companion::kMtp);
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
    AddHeadBeside(model);
  } else if (mtp != "off") {
    ASSIGN_OR_RETURN(const std::string path, FetchAlone(mtp, hub, Companion::kMtp));
    RETURN_IF_ERROR(AddDraftHeadFile(model.spec, path));
  }
  if (options.mmproj == "auto") {
    model.spec.vision = VisionBeside(model);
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
