// Parses JSON that a client sent.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "common/status.h"

namespace yoke {

// Copying and printing a value recurse, so deeper input could exhaust a thread's stack.
inline constexpr int kMaxJsonDepth = 64;

// Parses an object into nlohmann::json or nlohmann::ordered_json. The latter takes time quadratic
// in the number of keys, so limit its input. Fails with InvalidArgument, calling the text `name`.
template <typename Json>
absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& name);

}  // namespace yoke
