// JSON to and from clients and models. Keys keep their order, since a chat template shows it.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "common/base/status.h"

namespace yoke {

// These take time linear in the text. They fail with InvalidArgument, calling the text `name`, also
// if the value is too deep or has too many parts to handle safely. A lone surrogate becomes U+FFFD.
absl::StatusOr<nlohmann::ordered_json> ParseJsonValue(std::string_view text,
                                                      const std::string& name);
absl::StatusOr<nlohmann::ordered_json> ParseJsonObject(std::string_view text,
                                                       const std::string& name);

// On one line. Bytes that are not UTF-8 become U+FFFD.
std::string DumpJson(const nlohmann::ordered_json& value);

// Null if `object` has no such member or is no object. Null can be iterated over as if empty.
const nlohmann::ordered_json& MemberOf(const nlohmann::ordered_json& object, std::string_view key);

}  // namespace yoke
