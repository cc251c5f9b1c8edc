// A model's head for multi-token prediction: a block after its layers, in its own file or in an
// `mtp-` file beside it.
#pragma once

#include <string>
#include <vector>

#include "common/model/model_spec.h"

namespace yoke {

// A head is named by its file's path from the model's folder, or by this.
inline constexpr const char* kOwnDraftHead = "built-in";

// Sets `model.draft_head`.
absl::Status AddDraftHead(ModelSpec& model, const std::string& name);
std::string DraftHeadName(const ModelSpec& model);

// Likewise from the file at `path`.
absl::Status AddDraftHeadFile(ModelSpec& model, const std::string& path);

// Adds the first head that suits: the model's own, or else one of the files at the absolute
// `paths`. If there are some and none suits, returns why.
std::vector<std::string> FindDraftHead(ModelSpec& model, const std::vector<std::string>& paths);

}  // namespace yoke
