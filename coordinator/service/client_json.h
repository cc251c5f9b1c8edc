// Parses JSON that a client sent.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "common/status.h"

namespace yoke {

// Parses an object into nlohmann::json or nlohmann::ordered_json. The latter takes time quadratic
// in the number of keys, so limit its input. Fails with InvalidArgument, calling the text `name`,
// also if the value is too deep or has too many parts to handle safely.
template <typename Json>
absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& name);

}  // namespace yoke
