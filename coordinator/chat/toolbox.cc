#include "coordinator/chat/toolbox.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/str_split.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// References may form a cycle.
constexpr size_t kMaxSchemas = 256;

// What a reference such as "#/$defs/City" points to, or null.
const Json& Resolve(const Json& root, const std::string& reference) {
  const Json* target = &root;
  for (const auto key : absl::StrSplit(reference, '/')) {
    if (key != "#") target = &MemberOf(*target, std::string(key));
  }
  return *target;
}

// `schema`, and those that it refers to or is combined from.
std::vector<const Json*> Alternatives(const Json& root, const Json& schema) {
  std::vector<const Json*> found = {&schema};
  for (size_t i = 0; i < found.size() && found.size() < kMaxSchemas; ++i) {
    const Json& next = *found[i];
    if (const Json& reference = MemberOf(next, "$ref"); reference.is_string()) {
      found.push_back(&Resolve(root, reference.get<std::string>()));
    }
    for (const char* combination : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& part : MemberOf(next, combination)) found.push_back(&part);
    }
  }
  return found;
}

void AddTypes(const Json& schema, JsonTypes& types) {
  // Iterating over a lone name visits that name.
  for (const Json& name : MemberOf(schema, "type")) {
    if (name.is_string()) types.insert(name.get<std::string>());
  }
  if (MemberOf(schema, "nullable") == true && !types.empty()) types.insert("null");
  for (const Json& value : MemberOf(schema, "enum")) types.insert(value.type_name());
  if (schema.contains("const")) types.insert(MemberOf(schema, "const").type_name());
}

}  // namespace

ToolSchema::ToolSchema() : schema_(std::make_shared<const Json>()) {}

ToolSchema::ToolSchema(std::shared_ptr<const Json> schema) : schema_(std::move(schema)) {}

bool ToolSchema::Names(const std::string& argument) const {
  return std::ranges::any_of(Alternatives(*schema_, *schema_), [&](const Json* object) {
    return MemberOf(*object, "properties").contains(argument);
  });
}

bool ToolSchema::NamesAny() const {
  return std::ranges::any_of(Alternatives(*schema_, *schema_), [](const Json* object) {
    return !MemberOf(*object, "properties").empty();
  });
}

JsonTypes ToolSchema::TypesOf(const std::string& argument) const {
  const bool is_named = Names(argument);
  JsonTypes types;
  for (const Json* object : Alternatives(*schema_, *schema_)) {
    const Json& property = is_named ? MemberOf(MemberOf(*object, "properties"), argument)
                                    : MemberOf(*object, "additionalProperties");
    for (const Json* schema : Alternatives(*schema_, property)) AddTypes(*schema, types);
  }
  return types;
}

Toolbox::Toolbox(Json tools) : tools_(std::make_shared<const Json>(std::move(tools))) {}

std::optional<ToolSchema> Toolbox::Find(const std::string& tool) const {
  if (empty()) return std::nullopt;
  for (const Json& candidate : *tools_) {
    const Json& function = MemberOf(candidate, "function");
    if (MemberOf(function, "name") != tool) continue;
    return ToolSchema({tools_, &MemberOf(function, "parameters")});
  }
  return std::nullopt;
}

}  // namespace yoke
