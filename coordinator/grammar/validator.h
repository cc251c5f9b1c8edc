// Checks a JSON value against a schema.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "absl/status/status.h"
#include "coordinator/grammar/schema.h"

namespace yoke {

// Fails with Aborted and a message such as `breaks "uniqueItems" at "/tags"`, or one that says the
// check ran past its limit on work.
absl::Status Validate(const Schema& schema, const nlohmann::ordered_json& value);

// Whether `constant` passes the keywords of `schema` for its own type, and not of any subschema.
// The search of an enum is skipped if `constant` is one of its own elements.
bool AllowsConstant(const Schema& schema, const nlohmann::ordered_json& constant);

}  // namespace yoke
