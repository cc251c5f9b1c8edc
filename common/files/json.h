// JSON files from strangers.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "common/base/status.h"

namespace yoke {

// Fails unless `text` is one JSON object, of a size that a model's settings or index can have.
absl::StatusOr<nlohmann::json> ParseJsonObject(std::string_view text);

}  // namespace yoke
