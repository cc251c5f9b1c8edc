#include "coordinator/text/toolbox.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using Types = std::set<std::string>;  // JSON Schema's names. Empty if the schema names none.

// References may form a cycle.
constexpr size_t kMaxSchemas = 256;

const Json& FindFunction(const Json& tools, const std::string& name) {
  static const Json none;
  for (const Json& tool : tools) {
    const Json& function = MemberOf(tool, "function");
    if (MemberOf(function, "name") == name) return function;
  }
  return none;
}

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

void AddTypes(const Json& schema, Types& types) {
  // Iterating over a lone name visits that name.
  for (const Json& name : MemberOf(schema, "type")) {
    if (name.is_string()) types.insert(name.get<std::string>());
  }
  for (const Json& value : MemberOf(schema, "enum")) types.insert(value.type_name());
  if (schema.contains("const")) types.insert(MemberOf(schema, "const").type_name());
}

Types TypesOf(const Json& parameters, const std::string& argument) {
  Types types;
  for (const Json* object : Alternatives(parameters, parameters)) {
    const Json& property = MemberOf(MemberOf(*object, "properties"), argument);
    for (const Json* schema : Alternatives(parameters, property)) AddTypes(*schema, types);
  }
  return types;
}

bool Allows(const Types& types, const Json& value) {
  const bool whole = value.is_number() && value.get<double>() == std::floor(value.get<double>());
  return types.empty() || types.contains(value.type_name()) || (whole && types.contains("integer"));
}

// Templates show the model its earlier arguments with Python's spelling of these constants.
std::optional<Json> ReadLiteral(const std::string& text) {
  const auto word = absl::StripAsciiWhitespace(text);
  if (word == "True" || word == "False") return Json(word == "True");
  if (word == "None") return Json();
  absl::StatusOr<Json> value = ParseJsonValue(text, "the argument");
  if (!value.ok()) return std::nullopt;
  return *std::move(value);
}

Json FromBareText(const std::string& text, const Types& types) {
  std::optional<Json> value = ReadLiteral(text);
  return value && !value->is_string() && Allows(types, *value) ? *std::move(value) : Json(text);
}

Json TypedValue(const Argument& argument, const Types& types) {
  if (argument.form == Argument::Form::kBare) return FromBareText(argument.text, types);
  Json value = argument.text;
  if (argument.form == Argument::Form::kJson) value = ReadLiteral(argument.text).value_or(value);
  if (Allows(types, value)) return value;
  if (value.is_string()) return FromBareText(value.get<std::string>(), types);
  if (types.contains("string") && !value.is_null()) return argument.text;
  return value;
}

}  // namespace

Toolbox::Toolbox() : Toolbox(Json::array()) {}

Toolbox::Toolbox(Json tools) : tools_(std::make_shared<const Json>(std::move(tools))) {}

bool Toolbox::Has(const std::string& tool) const { return !FindFunction(*tools_, tool).is_null(); }

ToolCall Toolbox::MakeCall(const std::string& tool, const std::vector<Argument>& arguments) const {
  const Json& parameters = MemberOf(FindFunction(*tools_, tool), "parameters");
  Json values = Json::object();
  for (const Argument& argument : arguments) {
    values[argument.name] = TypedValue(argument, TypesOf(parameters, argument.name));
  }
  return {tool, DumpJson(values)};
}

}  // namespace yoke
