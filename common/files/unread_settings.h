// What becomes of the settings in a model's files that no reader has asked for.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "common/files/model_files.h"

namespace yoke {

struct ReadKeys {
  std::string prefix;  // Of the architecture's keys: "llama." in a GGUF file, else empty.
  std::set<std::string, std::less<>> names;  // In full.
};

// Fails, naming it, on an unread setting that is known to change results, unless it has the value
// that turns it off.
absl::Status RefuseUnsupportedSettings(const ModelFiles& files, const ReadKeys& read);

// The other unread settings, less those that are known to leave results alone.
std::vector<std::string> FindUnknownSettings(const ModelFiles& files, const ReadKeys& read);

}  // namespace yoke
