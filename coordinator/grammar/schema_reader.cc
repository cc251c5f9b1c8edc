// SchemaDocument::Read.
#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <unordered_map>

#include "common/files/errors.h"
#include "coordinator/grammar/references.h"
#include "coordinator/grammar/schema.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// A short pattern can compile to 64 KiB.
constexpr size_t kMaxCompiledPatternBytes = 4 << 20;
// Each may be run on every name.
constexpr int kMaxNamePatterns = 256;
// Parsed JSON is many times the size of its text.
constexpr size_t kBytesPerTextByte = 12;

constexpr std::pair<std::string_view, uint8_t> kTypeNames[] = {
    {"null", kNull},       {"boolean", kBoolean},
    {"integer", kInteger}, {"number", kInteger | kFraction},
    {"string", kString},   {"array", kArray},
    {"object", kObject}};

// The subschemas that apply to the same value as `schema`.
std::vector<const Schema*> InPlaceSubschemas(const Schema& schema) {
  std::vector<const Schema*> all = schema.any_of.empty() ? schema.all_of : schema.any_of;
  if (const auto& conditions = schema.conditions) {
    all.insert(all.end(), {conditions->negated, conditions->condition, conditions->then,
                           conditions->otherwise});
    for (const auto& [name, dependent] : conditions->dependent_schemas) all.push_back(dependent);
  }
  std::erase(all, nullptr);
  return all;
}

// A topological sort, which leaves out what lies on a cycle.
bool HasInPlaceCycle(const std::deque<Schema>& schemas) {
  std::vector<int> parents(schemas.size());
  for (const Schema& schema : schemas) {
    for (const Schema* child : InPlaceSubschemas(schema)) ++parents[child->id];
  }
  std::vector<const Schema*> sorted;
  for (const Schema& schema : schemas) {
    if (parents[schema.id] == 0) sorted.push_back(&schema);
  }
  for (size_t i = 0; i < sorted.size(); ++i) {
    for (const Schema* child : InPlaceSubschemas(*sorted[i])) {
      if (--parents[child->id] == 0) sorted.push_back(child);
    }
  }
  return sorted.size() < schemas.size();
}

}  // namespace

std::string Excerpt(std::string_view text) { return DumpJson(text.substr(0, 80)); }

// Works from a queue, since a chain of references can be far deeper than the stack.
class SchemaDocument::Reader {
 public:
  explicit Reader(SchemaDocument& document) : document_(document), references_(*document.json_) {}

  absl::Status Run() {
    Subschema(*document_.json_);
    while (!unread_.empty() && failure_.ok()) {
      const auto [json, schema] = unread_.back();
      unread_.pop_back();
      Read(*json, *schema);
    }
    RETURN_IF_ERROR(failure_);
    if (HasInPlaceCycle(document_.schemas_)) return Invalid("has a $ref that only leads to itself");
    document_.size_bytes_ += pattern_bytes_;
    for (const Schema& schema : document_.schemas_) {
      document_.size_bytes_ += sizeof(Schema) + schema.number.heap_bytes() +
                               schema.string.heap_bytes() + schema.array.heap_bytes() +
                               schema.object.heap_bytes();
    }
    return absl::OkStatus();
  }

 private:
  Schema& New() {
    std::deque<Schema>& schemas = document_.schemas_;
    if (schemas.size() < kMaxSubschemas) {
      return schemas.emplace_back(Schema{.id = static_cast<int>(schemas.size())});
    }
    failure_.Update(Invalid("has more than %d subschemas", kMaxSubschemas));
    return overflow_;
  }

  Schema* Subschema(const Json& json) {
    Schema*& schema = read_[&json];
    if (schema == nullptr) unread_.emplace_back(&json, schema = &New());
    return schema;
  }

  void Read(const Json& json, Schema& outer) {
    if (json == false) {
      outer.types = 0;
      outer.is_transparent = false;
    } else if (!json.is_object() && !json.is_boolean()) {
      failure_.Update(Invalid("has a %s where a schema belongs", json.type_name()));
    }
    if (!json.is_object()) return;
    Schema& schema = MemberOf(json, "nullable") == true ? OrNull(outer) : outer;
    for (const auto& [keyword, value] : json.get_ref<const Json::object_t&>()) {
      // Some serialisers write null for each keyword that is not set.
      if (value.is_null() && keyword != "const") continue;
      keyword_ = keyword;
      if (ReadGeneral(value, schema) || ReadNumeric(json, value, schema) ||
          ReadString(value, schema) || ReadArray(json, value, schema) ||
          ReadObject(value, schema)) {
        schema.is_transparent = false;
      } else {
        ReadApplicator(value, schema);
        ReadCondition(value, schema);
      }
    }
    // Zod gives both, and its pattern may allow more than the format, such as a time without
    // seconds.
    if (schema.string->pattern != nullptr) schema.string.Edit().format = nullptr;
  }

  // Makes `outer` allow null or what the result allows, which is OpenAPI's `nullable`.
  Schema& OrNull(Schema& outer) {
    Schema& inner = New();
    Schema& null = New();
    null.types = kNull;
    outer.any_of = {&inner, &null};
    outer.is_transparent = null.is_transparent = false;
    return inner;
  }

  // Each of the next five returns whether `keyword_` is one of its own.

  bool ReadGeneral(const Json& value, Schema& schema) {
    if (keyword_ == "type") {
      schema.types &= Types(value);
    } else if (keyword_ == "const" || keyword_ == "enum") {
      Schema& holder = schema.constants ? Conjunct(schema) : schema;
      holder.is_const = keyword_ == "const";
      holder.constants = holder.is_const ? std::span(&value, 1) : List(value);
    } else if (keyword_ == "not" && (value == true || value == Json::object())) {
      schema.types = 0;
    } else {
      return false;
    }
    return true;
  }

  bool ReadNumeric(const Json& json, const Json& value, Schema& schema) {
    const bool is_exclusive = keyword_ == "exclusiveMinimum" || keyword_ == "exclusiveMaximum";
    // Draft 4 has flags that make `minimum` and `maximum` exclusive.
    if (is_exclusive && value.is_boolean()) return true;
    if (keyword_ == "minimum" || keyword_ == "exclusiveMinimum") {
      const bool flag = MemberOf(json, "exclusiveMinimum") == true;
      schema.number.Edit().range.Intersect(
          {.low = NumberBound{Number(value), is_exclusive || flag}});
    } else if (keyword_ == "maximum" || keyword_ == "exclusiveMaximum") {
      const bool flag = MemberOf(json, "exclusiveMaximum") == true;
      schema.number.Edit().range.Intersect(
          {.high = NumberBound{Number(value), is_exclusive || flag}});
    } else if (keyword_ == "multipleOf") {
      schema.number.Edit().multiple_of = static_cast<double>(Number(value));
      Expect(schema.number->multiple_of > 0);
    } else {
      return false;
    }
    return true;
  }

  bool ReadString(const Json& value, Schema& schema) {
    if (keyword_ == "pattern") {
      schema.string.Edit().pattern = Compile(String(value));
    } else if (keyword_ == "format") {
      schema.string.Edit().format = FormatPattern(String(value));
    } else if (IsCountOf("Length")) {
      ReadCount(value, schema.string.Edit().length);
    } else {
      return false;
    }
    return true;
  }

  bool ReadArray(const Json& json, const Json& value, Schema& schema) {
    if (keyword_ == "prefixItems" || (keyword_ == "items" && value.is_array())) {
      schema.array.Edit().prefix_items = Subschemas(value);
    } else if (keyword_ == "items" ||
               (keyword_ == "additionalItems" && MemberOf(json, "items").is_array())) {
      schema.array.Edit().items = Subschema(value);
    } else if (keyword_ == "uniqueItems") {
      schema.array.Edit().unique_items = Expect(value.is_boolean()) && value == true;
    } else if (IsCountOf("Items")) {
      ReadCount(value, schema.array.Edit().item_count);
    } else {
      return false;
    }
    return true;
  }

  bool ReadObject(const Json& value, Schema& schema) {
    if (keyword_ == "properties") {
      Schema::ObjectKeywords& object = schema.object.Edit();
      object.has_properties = true;
      for (const auto& [name, child] : Members(value)) {
        object.properties.emplace_back(name, Subschema(child));
      }
      object.properties_by_name.resize(object.properties.size());
      std::iota(object.properties_by_name.begin(), object.properties_by_name.end(), 0);
      std::ranges::sort(object.properties_by_name, {},
                        [&](int index) { return object.properties[index].first; });
    } else if (keyword_ == "required" && !value.is_boolean()) {  // Draft 3's flag is ignored.
      for (const Json& name : List(value)) schema.object.Edit().required.push_back(String(name));
    } else if (keyword_ == "patternProperties") {
      for (const auto& [source, child] : Members(value)) {
        schema.object.Edit().pattern_properties.emplace_back(Compile(source), Subschema(child));
        if (++name_patterns_ <= kMaxNamePatterns) continue;
        failure_.Update(Invalid("has more than %d patternProperties", kMaxNamePatterns));
      }
    } else if (keyword_ == "additionalProperties") {
      schema.object.Edit().additional_properties = Subschema(value);
    } else if (keyword_ == "unevaluatedProperties") {
      schema.object.Edit().unevaluated_properties = Subschema(value);
    } else if (keyword_ == "propertyNames") {
      schema.object.Edit().property_names = Subschema(value);
    } else if (IsCountOf("Properties")) {
      ReadCount(value, schema.object.Edit().property_count);
    } else {
      return false;
    }
    return true;
  }

  void ReadApplicator(const Json& value, Schema& schema) {
    if (keyword_ == "$ref" || keyword_ == "$dynamicRef" || keyword_ == "$recursiveRef") {
      const Json* json = Expect(value.is_string()) ? references_.Find(value) : nullptr;
      if (json == nullptr) {
        failure_.Update(
            Invalid("has the $ref %s, which is not within the schema", Excerpt(String(value))));
        return;
      }
      Schema* target = Subschema(*json);
      target->is_shared = true;
      schema.all_of.push_back(target);
    } else if (keyword_ == "allOf") {
      for (const Json& child : List(value)) schema.all_of.push_back(Subschema(child));
    } else if (keyword_ == "anyOf" || keyword_ == "oneOf") {
      Schema& choice = Conjunct(schema);
      choice.any_of = Subschemas(value);
      choice.is_one_of = keyword_ == "oneOf";
      if (choice.any_of.empty()) choice.types = 0;
    }
  }

  void ReadCondition(const Json& value, Schema& schema) {
    using Conditions = Schema::Conditions;
    static constexpr std::pair<std::string_view, const Schema * Conditions::*> kSubschemas[] = {
        {"not", &Conditions::negated},       {"if", &Conditions::condition},
        {"then", &Conditions::then},         {"else", &Conditions::otherwise},
        {"contains", &Conditions::contains}, {"unevaluatedItems", &Conditions::unevaluated_items}};
    const auto conditions = [&]() -> Conditions& {
      if (schema.conditions == nullptr) schema.conditions = std::make_unique<Conditions>();
      schema.is_transparent = false;
      return *schema.conditions;
    };
    for (const auto& [keyword, field] : kSubschemas) {
      if (keyword_ == keyword) conditions().*field = Subschema(value);
    }
    if (IsCountOf("Contains")) ReadCount(value, conditions().contains_count);
    if (keyword_ != "dependencies" && keyword_ != "dependentRequired" &&
        keyword_ != "dependentSchemas") {
      return;
    }
    conditions().is_spelt_dependencies = keyword_ == "dependencies";
    for (const auto& [name, demand] : Members(value)) {
      if (!demand.is_array()) {
        conditions().dependent_schemas.emplace_back(name, Subschema(demand));
        continue;
      }
      for (const Json& other : demand) {
        conditions().dependent_required.emplace_back(name, String(other));
      }
    }
  }

  // Reads "min" or "max" and `noun`.
  bool IsCountOf(std::string_view noun) const {
    return (keyword_.starts_with("min") || keyword_.starts_with("max")) &&
           keyword_.substr(3) == noun;
  }

  void ReadCount(const Json& value, CountRange& range) {
    const long double count = Number(value);
    if (Expect(count >= 0 && std::trunc(count) == count)) {
      (keyword_.starts_with("min") ? range.min : range.max) =
          static_cast<int64_t>(std::min<long double>(count, CountRange::kUnbounded));
    }
  }

  // A new member of `schema.all_of`.
  Schema& Conjunct(Schema& schema) {
    Schema& conjunct = New();
    conjunct.is_transparent = false;
    schema.all_of.push_back(&conjunct);
    return conjunct;
  }

  uint8_t Types(const Json& value) {
    uint8_t types = 0;
    for (const Json& json : value.is_array() ? List(value) : std::span(&value, 1)) {
      const std::string_view name = String(json);
      const auto* known = std::ranges::find(kTypeNames, name, [](auto type) { return type.first; });
      if (known == std::end(kTypeNames)) {
        failure_.Update(Invalid("has the unknown type %s", Excerpt(name)));
      } else {
        types |= known->second;
      }
    }
    return types;
  }

  const Pattern* Compile(std::string_view source) {
    const Pattern*& known = patterns_[source];
    if (known != nullptr || !failure_.ok()) return known;
    const absl::StatusOr<Pattern> pattern = Pattern::Compile(source);
    if (!pattern.ok()) {
      failure_.Update(Invalid("has the pattern %s, which is not valid: %s", Excerpt(source),
                              pattern.status().message()));
      return nullptr;
    }
    pattern_bytes_ += pattern->size_bytes();
    if (pattern_bytes_ > kMaxCompiledPatternBytes) {
      failure_.Update(
          Invalid("has patterns that compile to more than %d bytes", kMaxCompiledPatternBytes));
    }
    return known = &document_.patterns_.emplace_back(*pattern);
  }

  std::vector<const Schema*> Subschemas(const Json& value) {
    std::vector<const Schema*> schemas;
    for (const Json& child : List(value)) schemas.push_back(Subschema(child));
    return schemas;
  }

  bool Expect(bool is_sound) {
    if (!is_sound)
      failure_.Update(Invalid("has a value of %s that is not valid", Excerpt(keyword_)));
    return is_sound;
  }

  long double Number(const Json& value) {
    return Expect(value.is_number()) ? value.get<long double>() : 0;
  }

  std::string_view String(const Json& value) {
    if (!Expect(value.is_string())) return "";
    return value.get_ref<const std::string&>();
  }

  std::span<const Json> List(const Json& value) {
    if (!Expect(value.is_array())) return {};
    return value.get_ref<const Json::array_t&>();
  }

  std::span<const Json::object_t::value_type> Members(const Json& value) {
    // PHP and Lua write an empty object as [].
    if (value == Json::array() || !Expect(value.is_object())) return {};
    return value.get_ref<const Json::object_t&>();
  }

  SchemaDocument& document_;
  References references_;
  std::unordered_map<const Json*, Schema*> read_;
  std::vector<std::pair<const Json*, Schema*>> unread_;
  std::map<std::string_view, const Pattern*> patterns_;
  size_t pattern_bytes_ = 0;
  int name_patterns_ = 0;
  Schema overflow_;           // Stands in for every subschema past the limit.
  std::string_view keyword_;  // The one being read.
  absl::Status failure_;
};

absl::StatusOr<std::shared_ptr<const SchemaDocument>> SchemaDocument::Read(
    std::string_view text, const std::string& label) {
  ASSIGN_OR_RETURN(Json json, ParseJsonObject(text, label));
  auto document = std::make_shared<SchemaDocument>();
  document->label_ = label;
  document->json_ = std::make_shared<const Json>(std::move(json));
  document->size_bytes_ = text.size() * kBytesPerTextByte;
  if (const absl::Status status = Reader(*document).Run(); !status.ok()) {
    return Invalid("%s %s", label, status.message());
  }
  return document;
}

}  // namespace yoke
