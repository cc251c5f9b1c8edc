#include "coordinator/cli/model_source.h"

#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/architectures/draft_head.h"
#include "coordinator/cli/console.h"

namespace yoke {
namespace {

absl::StatusOr<std::string> Fetch(const std::string& name, const HubOptions& hub) {
  absl::StatusOr<std::string> path = ResolveModel(name, hub);
  ClearProgress();
  return path;
}

std::optional<VisionSpec> VisionBeside(const OpenedModel& model) {
  if (!CanTakeImages(model.spec)) return std::nullopt;
  absl::Status failure;
  for (const std::string& path : FilesBeside(model.path, Companion::kMmproj)) {
    absl::StatusOr<VisionSpec> vision = OpenVision(path, model.spec);
    if (vision.ok()) return *std::move(vision);
    failure.Update(vision.status());
  }
  if (!failure.ok()) Warn(absl::StrCat("images are off: ", failure.message()));
  return std::nullopt;
}

}  // namespace

absl::StatusOr<OpenedModel> FetchAndOpen(const ModelOptions& options, HubOptions hub) {
  if (options.mmproj == "auto") hub.companions.push_back(Companion::kMmproj);
  const bool drafts = options.plan.speculate != "off" && !options.plan.exact;
  if (drafts) hub.companions.push_back(Companion::kMtp);
  OpenedModel model;
  ASSIGN_OR_RETURN(model.path, Fetch(options.model, hub));
  ASSIGN_OR_RETURN(model.spec, OpenModel(model.path));
  if (drafts) {
    const std::vector<std::string> paths = FilesBeside(model.path, Companion::kMtp);
    for (const std::string& problem : FindDraftHead(model.spec, paths)) {
      Warn("no draft head from " + problem);
    }
  }
  if (options.mmproj == "auto") {
    model.spec.vision = VisionBeside(model);
  } else if (options.mmproj != "off") {
    hub.wants_only_mmproj = true;
    ASSIGN_OR_RETURN(const std::string path, Fetch(options.mmproj, hub));
    ASSIGN_OR_RETURN(model.spec.vision, OpenVision(path, model.spec));
  }
  if (model.spec.vision) Log("the vision encoder is " + model.spec.vision->files->path.string());
  return model;
}

}  // namespace yoke
