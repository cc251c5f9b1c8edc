// Which schemas can be enforced.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "common/status.h"

namespace yoke {

// Fails, naming the keyword, if one at the top of `schema` is not supported, has a value of the
// wrong kind, or stands beside one that it cannot be combined with.
absl::Status CheckKeywords(const nlohmann::ordered_json& schema);

// What the value of a "$ref" points to. Fails if that is nothing, or leads back to itself before
// any text.
absl::StatusOr<const nlohmann::ordered_json*> FollowReference(
    const nlohmann::ordered_json& root, const nlohmann::ordered_json& reference);

}  // namespace yoke
