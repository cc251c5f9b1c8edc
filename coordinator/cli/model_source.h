// From the options that name a model to its open files.
#pragma once

#include <string>

#include "common/model/model_spec.h"
#include "coordinator/cli/commands.h"
#include "coordinator/hub/hub.h"

namespace yoke {

struct OpenedModel {
  std::string path;
  ModelSpec spec;
};

// Downloads what is missing. The vision encoder and the draft head are those that `options` name,
// which must suit the model, or else the best ones beside the model that do, if any.
absl::StatusOr<OpenedModel> FetchAndOpen(const ModelOptions& options, HubOptions hub);

}  // namespace yoke
