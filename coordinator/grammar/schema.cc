#include "coordinator/grammar/schema.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "common/files/errors.h"
#include "coordinator/grammar/keywords.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using State = Grammar::State;
constexpr State kNever = Grammar::kNever;
constexpr State kReturn = Grammar::kReturn;

constexpr size_t kMostReferences = 1024;

const Json& Anything() {
  static const Json schema = Json::object();
  return schema;
}

const Json& SchemaAt(const Json& schema, const char* key) {
  return schema.contains(key) ? schema[key] : Anything();
}

std::optional<int64_t> CountAt(const Json& schema, const char* key) {
  return schema.contains(key) ? std::optional(schema[key].get<int64_t>()) : std::nullopt;
}

// A schema with properties or items but no type surely means that kind of value.
std::set<std::string> TypesOf(const Json& schema) {
  if (schema.contains("type")) return {schema["type"].begin(), schema["type"].end()};
  if (schema.contains("properties")) return {"object"};
  if (schema.contains("items")) return {"array"};
  return {"array", "boolean", "null", "number", "object", "string"};
}

std::string Closing(const ArgumentTags& tags) { return std::string(tags.padding).append(tags.end); }

}  // namespace

absl::StatusOr<State> SchemaGrammar::JsonValue(State next) && {
  return Finish(Value(root_, nullptr, next));
}

absl::StatusOr<State> SchemaGrammar::Arguments(const ArgumentTags* tags, State next) && {
  RETURN_IF_ERROR(CheckKeywords(root_));
  for (const char* key : {"$ref", "allOf", "anyOf", "const", "enum"}) {
    if (root_.contains(key)) return Invalid("has \"%s\" at its top, which is not supported", key);
  }
  return Finish(tags == nullptr ? Object(root_, next) : Properties(root_, tags, next));
}

State SchemaGrammar::Fail(const absl::Status& failure) {
  failure_.Update(failure);
  return kNever;
}

absl::StatusOr<State> SchemaGrammar::Finish(State start) {
  while (!undefined_.empty()) {
    const Rule rule = undefined_.back();
    undefined_.pop_back();
    const State meaning = Value(*rule.first, rule.second, kReturn);
    if (meaning == kNever) start = kNever;
    grammar_.Define(rules_.at(rule), meaning);
  }
  RETURN_IF_ERROR(failure_);
  if (grammar_.is_too_large()) return Invalid("is too large, or has lengths that are");
  if (start == kNever) return Invalid("allows no value");
  return start;
}

State SchemaGrammar::Shared(const Json& schema, const ArgumentTags* tags, State next) {
  if (schema == false) return kNever;
  const auto [rule, is_new] = rules_.try_emplace({&schema, tags});
  if (is_new) {
    rule->second = grammar_.Declare();
    undefined_.push_back(rule->first);
  }
  return grammar_.Call(rule->second, next);
}

State SchemaGrammar::Value(const Json& schema, const ArgumentTags* tags, State next) {
  if (const absl::Status status = CheckKeywords(schema); !status.ok()) return Fail(status);
  if (schema == false || !failure_.ok() || grammar_.is_too_large()) return kNever;
  if (schema.contains("$ref")) {
    const Json*& target = references_[schema["$ref"].get<std::string>()];
    if (references_.size() > kMostReferences) return Fail(Invalid("has too many of \"$ref\""));
    const absl::StatusOr<const Json*> found =
        target != nullptr ? target : FollowReference(root_, schema["$ref"]);
    return found.ok() ? Shared(*(target = *found), tags, next) : Fail(found.status());
  }
  if (schema.contains("enum") || schema.contains("const")) return Constants(schema, tags, next);
  std::vector<State> choices;
  for (const char* key : {"anyOf", "allOf"}) {
    if (!schema.contains(key)) continue;
    for (const Json& choice : schema[key]) choices.push_back(Value(choice, tags, next));
    return grammar_.Either(choices);
  }
  for (const std::string& type : TypesOf(schema)) {
    if (type == "string") {
      choices.push_back(String(schema, tags, next));
    } else if (tags == nullptr) {
      choices.push_back(NonString(schema, type, next));
    } else {
      const State closing = grammar_.Text(Closing(*tags), next);
      choices.push_back(grammar_.Text(tags->before_json, NonString(schema, type, closing)));
    }
  }
  return grammar_.Either(choices);
}

State SchemaGrammar::Constants(const Json& schema, const ArgumentTags* tags, State next) {
  const std::set<std::string> types = TypesOf(schema);
  std::vector<std::string> texts;
  for (const Json& value :
       schema.contains("enum") ? schema["enum"] : Json::array({schema["const"]})) {
    const bool is_integer = value.is_number_integer() && types.contains("integer");
    if (!is_integer && !types.contains(value.type_name())) continue;
    if (tags == nullptr) {
      texts.push_back(DumpJson(value));
    } else if (value.is_string()) {
      texts.push_back(std::string(tags->before_string) + value.get<std::string>() + Closing(*tags));
    } else {
      texts.push_back(std::string(tags->before_json) + DumpJson(value) + Closing(*tags));
    }
  }
  return grammar_.AnyOf(std::move(texts), next);
}

State SchemaGrammar::String(const Json& schema, const ArgumentTags* tags, State next) {
  const int64_t least = CountAt(schema, "minLength").value_or(0);
  const std::optional<int64_t> most = CountAt(schema, "maxLength");
  if (tags == nullptr) return syntax_.String(least, most, next);
  return grammar_.Text(tags->before_string,
                       least == 0 && !most
                           ? grammar_.Until(tags->end, next)
                           : syntax_.BareString(least, most, grammar_.Text(Closing(*tags), next)));
}

State SchemaGrammar::NonString(const Json& schema, const std::string& type, State next) {
  if (type == "null") return grammar_.Text("null", next);
  if (type == "boolean") return grammar_.AnyOf({"false", "true"}, next);
  if (type == "integer" || type == "number") return Number(schema, type == "integer", next);
  if (type == "array") return Array(schema, next);
  if (type == "object") return Object(schema, next);
  return Fail(Invalid("has the unknown type \"%s\"", type.substr(0, 80)));
}

State SchemaGrammar::Number(const Json& schema, bool is_whole, State next) {
  bool has_bound = false;
  // As a lower bound of `sign` times the number.
  const auto tightest = [&](int sign, const char* included, const char* excluded) {
    NumberBound bound = {-JsonSyntax::kLargest};
    for (const char* key : {included, excluded}) {
      if (!schema.contains(key)) continue;
      has_bound = true;
      const double value = sign * schema[key].get<double>();
      if (!is_whole && value != std::ceil(value)) {
        Fail(Invalid("has a \"%s\" that is not whole, which is not supported", key));
      }
      if (value < static_cast<double>(bound.value)) continue;
      bound = {static_cast<int64_t>(std::min(std::ceil(value), 2.0 * JsonSyntax::kLargest)),
               key == excluded && value == std::ceil(value)};
    }
    return NumberBound{sign * bound.value, bound.excluded};
  };
  const NumberBound low = tightest(1, "minimum", "exclusiveMinimum");
  const NumberBound high = tightest(-1, "maximum", "exclusiveMaximum");
  return has_bound || is_whole ? syntax_.Number(low, high, is_whole, next)
                               : syntax_.AnyNumber(next);
}

State SchemaGrammar::Array(const Json& schema, State next) {
  const Json& prefix = MemberOf(schema, "prefixItems");
  const Json& items = SchemaAt(schema, "items");
  const int64_t least = CountAt(schema, "minItems").value_or(0);
  const std::optional<int64_t> most = CountAt(schema, "maxItems");
  const State end = syntax_.Space(grammar_.Text("]", next));
  // The first item has no comma, so it counts among the leading ones even without a prefix.
  const int64_t leading =
      std::min(std::max<int64_t>(std::ssize(prefix), 1), most.value_or(INT64_MAX));
  if (least > most.value_or(least)) return kNever;
  State state = grammar_.Repeat(syntax_.Mark(",", Shared(items, nullptr, kReturn)),
                                std::max<int64_t>(least - leading, 0),
                                most ? std::optional(*most - leading) : std::nullopt, end);
  for (int64_t i = leading - 1; i >= 0; --i) {
    const State item = Shared(i < std::ssize(prefix) ? prefix[i] : items, nullptr, state);
    state = grammar_.Either({syntax_.Mark(i > 0 ? "," : "", item), i >= least ? end : kNever});
  }
  return grammar_.Text("[", state);
}

State SchemaGrammar::Object(const Json& schema, State next) {
  Grammar& g = grammar_;
  const State end = syntax_.Space(g.Text("}", next));
  if (schema.contains("properties") || !MemberOf(schema, "required").empty()) {
    return g.Text("{", Properties(schema, nullptr, end));
  }
  const State value = Shared(SchemaAt(schema, "additionalProperties"), nullptr, kReturn);
  if (value == kNever) return g.Text("{", end);
  const State member = syntax_.Space(syntax_.String(0, std::nullopt, syntax_.Mark(":", value)));
  return g.Text(
      "{", g.Either({g.Call(member, g.Repeat(g.Text(",", member), 0, std::nullopt, end)), end}));
}

std::vector<SchemaGrammar::Property> SchemaGrammar::PropertiesOf(const Json& schema) {
  const Json& names = MemberOf(schema, "required");
  std::set<std::string> required(names.begin(), names.end());
  std::vector<Property> properties;
  for (const auto& [name, value] : MemberOf(schema, "properties").items()) {
    properties.push_back({name, &value, required.erase(name) > 0});
  }
  for (const std::string& name : required) {
    properties.push_back({name, &SchemaAt(schema, "additionalProperties"), true});
  }
  return properties;
}

State SchemaGrammar::Properties(const Json& schema, const ArgumentTags* tags, State next) {
  Grammar& g = grammar_;
  State first = next;  // While no property has been written, so that no comma is due.
  const std::vector<Property> properties = PropertiesOf(schema);
  for (const auto& [name, value, is_required] : std::views::reverse(properties)) {
    const State member =
        tags == nullptr
            ? syntax_.Space(g.Text(DumpJson(name), syntax_.Mark(":", Value(*value, nullptr, next))))
            : g.Text(std::string(tags->before_name) + name,
                     Value(*value, tags, g.Text("\n", next)));
    first = g.Either({member, is_required ? kNever : first});
    next = g.Either({g.Text(tags == nullptr ? "," : "", member), is_required ? kNever : next});
  }
  return first;
}

}  // namespace yoke
