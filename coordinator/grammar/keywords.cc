#include "coordinator/grammar/keywords.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/files/errors.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kAnnotations[] = {"$comment", "$defs",       "$id",         "$schema",
                                        "default",  "definitions", "description", "examples",
                                        "title",    "readOnly",    "writeOnly",   "deprecated"};

bool IsAnything(const Json& /*value*/) { return true; }
bool IsSchema(const Json& value) { return value.is_object() || value.is_boolean(); }
bool IsList(const Json& value) { return value.is_array(); }
bool IsListOfOne(const Json& value) { return value.is_array() && value.size() == 1; }
bool IsObject(const Json& value) { return value.is_object(); }
bool IsString(const Json& value) { return value.is_string(); }
bool IsNumber(const Json& value) { return value.is_number(); }
bool IsCount(const Json& value) { return value.is_number_integer() && value.get<int64_t>() >= 0; }
bool AreStrings(const Json& value) { return std::all_of(value.begin(), value.end(), IsString); }
bool IsListOfStrings(const Json& value) { return value.is_array() && AreStrings(value); }

struct Keyword {
  const char* name;
  bool (*accepts)(const Json&);
  bool stands_alone = false;
};

constexpr Keyword kKeywords[] = {{"$ref", IsString, true},
                                 {"allOf", IsListOfOne, true},
                                 {"anyOf", IsList, true},
                                 {"const", IsAnything, true},
                                 {"enum", IsList, true},
                                 {"type", AreStrings},
                                 {"properties", IsObject},
                                 {"required", IsListOfStrings},
                                 {"additionalProperties", IsSchema},
                                 {"items", IsSchema},
                                 {"prefixItems", IsList},
                                 {"minItems", IsCount},
                                 {"maxItems", IsCount},
                                 {"minLength", IsCount},
                                 {"maxLength", IsCount},
                                 {"minimum", IsNumber},
                                 {"maximum", IsNumber},
                                 {"exclusiveMinimum", IsNumber},
                                 {"exclusiveMaximum", IsNumber}};

// Null if there is no such thing.
const Json& Resolve(const Json& root, const Json& reference) {
  static const Json none;
  const std::string path = reference.is_string() ? reference.get<std::string>() : "";
  if (path == "#") return root;
  if (!path.starts_with("#/")) return none;
  const Json* target = &root;
  for (const auto part : absl::StrSplit(absl::string_view(path).substr(2), '/')) {
    size_t index = 0;
    const bool is_index =
        target->is_array() && absl::SimpleAtoi(part, &index) && index < target->size();
    target = is_index ? &(*target)[index]
                      : &MemberOf(*target, absl::StrReplaceAll(part, {{"~1", "/"}, {"~0", "~"}}));
  }
  return *target;
}

}  // namespace

absl::Status CheckKeywords(const Json& schema) {
  if (!IsSchema(schema)) return Invalid("has a %s where a schema belongs", schema.type_name());
  if (schema.is_boolean()) return absl::OkStatus();
  std::string alone;
  std::vector<std::string> names;
  for (const auto& [name, value] : schema.items()) {
    if (std::ranges::count(kAnnotations, name) > 0 || name.starts_with("x-")) continue;
    const Keyword* keyword = std::ranges::find(kKeywords, name, &Keyword::name);
    if (keyword == std::end(kKeywords)) {
      return Invalid("has the keyword \"%s\", which is not supported", name.substr(0, 80));
    }
    if (!keyword->accepts(value))
      return Invalid("has a value of \"%s\" that is not supported", name);
    if (keyword->stands_alone) alone = name;
    names.push_back(name);
  }
  for (const std::string& name : names) {
    const bool filters_values = name == "type" && (alone == "enum" || alone == "const");
    if (alone.empty() || name == alone || filters_values) continue;
    return Invalid("has \"%s\" beside \"%s\", which is not supported", name, alone);
  }
  return absl::OkStatus();
}

absl::StatusOr<const Json*> FollowReference(const Json& root, const Json& reference) {
  constexpr size_t kMostChoices = 4096;
  const Json* target = &Resolve(root, reference);
  const std::string name = DumpJson(reference).substr(0, 80);
  if (target->is_null()) return Invalid("has the $ref %s, which is not within the schema", name);
  std::set<const Json*> seen;
  for (std::vector<const Json*> open = {target}; !open.empty();) {
    const Json& schema = *open.back();
    open.pop_back();
    if (!seen.insert(&schema).second) {
      if (&schema == target) return Invalid("has the $ref %s, which only leads to itself", name);
      continue;
    }
    if (seen.size() > kMostChoices) return Invalid("has too many choices behind the $ref %s", name);
    open.push_back(&Resolve(root, MemberOf(schema, "$ref")));
    for (const char* key : {"anyOf", "allOf"}) {
      for (const Json& choice : MemberOf(schema, key)) open.push_back(&choice);
    }
  }
  return target;
}

}  // namespace yoke
