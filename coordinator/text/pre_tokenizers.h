// The splitting rules of published tokenizers. A GGUF file holds only their name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"

namespace yoke {

struct PreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;
  bool ignore_merges = false;
  bool adds_bos = false;  // Unless the file says otherwise.
};

// Fails with Unimplemented, and lists the known names.
absl::StatusOr<PreTokenizer> FindPreTokenizer(const std::string& name);

// Whether `pattern` is one whose matches are known to cover any text.
bool LeavesNoGaps(const std::string& pattern);

}  // namespace yoke
