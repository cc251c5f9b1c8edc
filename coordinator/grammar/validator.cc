#include "coordinator/grammar/validator.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_set>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using Clock = std::chrono::steady_clock;

// Nested subschemas for one value and its parents. Each takes a few hundred bytes of stack.
constexpr int kMaxDepth = 4096;
constexpr auto kMaxTime = std::chrono::seconds(5);
constexpr size_t kMaxRemembered = 200'000;

struct Violation {
  std::string_view keyword;
  const Json* value;
};
using Verdict = std::optional<Violation>;

// Equal for values that JSON Schema calls equal, such as 1 and 1.0, or objects in another order.
std::string Canonical(const Json& value) {
  if (value.is_number()) return absl::StrFormat("%La", value.get<long double>() + 0);
  if (!value.is_structured()) return DumpJson(value);
  std::vector<std::string> parts;
  for (const auto& [key, child] : value.items()) parts.push_back(DumpJson(key) + Canonical(child));
  std::ranges::sort(parts);
  return (value.is_array() ? "[" : "{") + absl::StrJoin(parts, ",") + "]";
}

bool Equal(const Json& a, const Json& b) {
  if (!a.is_structured() || !b.is_structured()) return a == b;
  return a.size() == b.size() && Canonical(a) == Canonical(b);
}

bool IsMultiple(const Json& value, double step) {
  const auto number = value.get<long double>();
  if (value.is_number_integer() && std::trunc(step) == step) {
    return std::fmod(number, static_cast<long double>(step)) == 0;
  }
  // Both were written in decimal, and each has been rounded to a double.
  const long double quotient = number / step;
  return std::abs(quotient - std::round(quotient)) <= std::abs(quotient) * 0x1p-51L;
}

Verdict CheckCount(int64_t count, CountRange range, const char* min_keyword,
                   const char* max_keyword, const Json& value) {
  if (count < range.min) return Violation{min_keyword, &value};
  if (count > range.max) return Violation{max_keyword, &value};
  return std::nullopt;
}

Verdict CheckNumber(const Schema& schema, const Json& value) {
  const auto& [low, high] = schema.number->range;
  if (!NumberRange{.low = low}.Contains(value.get<long double>())) {
    return Violation{low->is_exclusive ? "exclusiveMinimum" : "minimum", &value};
  }
  if (!NumberRange{.high = high}.Contains(value.get<long double>())) {
    return Violation{high->is_exclusive ? "exclusiveMaximum" : "maximum", &value};
  }
  if (schema.number->multiple_of > 0 && !IsMultiple(value, schema.number->multiple_of)) {
    return Violation{"multipleOf", &value};
  }
  return std::nullopt;
}

Verdict CheckString(const Schema& schema, const Json& value) {
  const auto& text = value.get_ref<const std::string&>();
  if (schema.string->pattern != nullptr && !schema.string->pattern->Finds(text))
    return Violation{"pattern", &value};
  if (schema.string->format != nullptr && !schema.string->format->Finds(text))
    return Violation{"format", &value};
  const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  return CheckCount(std::ranges::count_if(text, starts_character), schema.string->length,
                    "minLength", "maxLength", value);
}

bool IsListed(std::span<const Json> constants, const Json& value) {
  const bool is_element = !std::less()(&value, constants.data()) &&
                          std::less()(&value, constants.data() + constants.size());
  return is_element || std::ranges::any_of(
                           constants, [&](const Json& constant) { return Equal(constant, value); });
}

// The keywords that involve no subschema and no child of the value.
Verdict CheckShallow(const Schema& schema, const Json& value) {
  if ((schema.types & TypeOf(value)) == 0) return Violation{"type", &value};
  if (schema.constants && !IsListed(*schema.constants, value)) {
    return Violation{schema.is_const ? "const" : "enum", &value};
  }
  if (value.is_number()) return CheckNumber(schema, value);
  return value.is_string() ? CheckString(schema, value) : std::nullopt;
}

// Whether it suggests that the value was meant for another branch of a union.
bool IsMismatch(const Violation& violation) {
  constexpr std::string_view kKeywords[] = {"type",     "const", "enum",
                                            "required", "anyOf", "additionalProperties"};
  return std::ranges::count(kKeywords, violation.keyword) > 0;
}

// The JSON pointer from `root` to `target`.
std::optional<std::string> PathTo(const Json& root, const Json* target) {
  if (&root == target) return "";
  if (!root.is_structured()) return std::nullopt;
  for (const auto& [key, child] : root.items()) {
    if (const std::optional<std::string> rest = PathTo(child, target)) {
      return "/" + absl::StrReplaceAll(key.substr(0, 80), {{"~", "~0"}, {"/", "~1"}}) + *rest;
    }
  }
  return std::nullopt;
}

class Validator {
 public:
  Verdict Check(const Schema& schema, const Json& value) {
    gave_up_ = gave_up_ || depth_ > kMaxDepth || Clock::now() > deadline_;
    if (gave_up_) return Violation{"", &value};
    // Without this, unions of recursive schemas take exponential time.
    const std::pair key(&schema, &value);
    if (const auto known = verdicts_.find(key); known != verdicts_.end()) return known->second;
    ++depth_;
    const Verdict verdict = CheckKeywords(schema, value);
    --depth_;
    if (verdicts_.size() > kMaxRemembered) verdicts_.clear();
    if (schema.is_shared) verdicts_.emplace(key, verdict);
    return verdict;
  }

  bool gave_up() const { return gave_up_; }

 private:
  using Evaluated = std::unordered_set<const Json*>;

  bool Passes(const Schema& schema, const Json& value) { return !Check(schema, value); }

  // Blames `keyword` itself where its schema is `false`.
  Verdict CheckChild(const char* keyword, const Schema* schema, const Json& child) {
    if (schema == nullptr) return std::nullopt;
    return schema->types == 0 ? Violation{keyword, &child} : Check(*schema, child);
  }

  Verdict CheckKeywords(const Schema& schema, const Json& value) {
    Verdict verdict = CheckShallow(schema, value);
    if (verdict) return verdict;
    if (value.is_array()) verdict = CheckArray(schema, value);
    if (value.is_object()) verdict = CheckObject(schema, value);
    for (const Schema* conjunct : schema.all_of) {
      if (!verdict) verdict = Check(*conjunct, value);
    }
    if (!verdict && !schema.any_of.empty()) verdict = CheckUnion(schema, value);
    if (!verdict && schema.conditions != nullptr)
      verdict = CheckConditions(*schema.conditions, value);
    return verdict ? verdict : CheckUnevaluated(schema, value);
  }

  Verdict CheckUnion(const Schema& schema, const Json& value) {
    Violation cause = {schema.is_one_of ? "oneOf" : "anyOf", &value};
    int matches = 0;
    for (const Schema* branch : schema.any_of) {
      const Verdict verdict = Check(*branch, value);
      if (!verdict && !schema.is_one_of) return std::nullopt;
      if (!verdict && ++matches > 1) return Violation{"oneOf", &value};
      if (verdict && !IsMismatch(*verdict)) cause = *verdict;
    }
    return matches == 1 ? Verdict() : cause;
  }

  Verdict CheckArray(const Schema& schema, const Json& value) {
    for (size_t i = 0; i < value.size(); ++i) {
      const Schema* item = i < schema.array->prefix_items.size() ? schema.array->prefix_items[i]
                                                                 : schema.array->items;
      if (const Verdict verdict = CheckChild("items", item, value[i])) return verdict;
    }
    if (std::unordered_set<std::string> seen; schema.array->unique_items) {
      for (const Json& item : value) {
        if (!seen.insert(Canonical(item)).second) return Violation{"uniqueItems", &value};
      }
    }
    return CheckCount(std::ssize(value), schema.array->item_count, "minItems", "maxItems", value);
  }

  Verdict CheckObject(const Schema& schema, const Json& value) {
    std::unordered_set<std::string_view> names;
    for (const auto& [name, child] : value.get_ref<const Json::object_t&>()) {
      names.insert(name);
      for (const Schema* demand : schema.object->SchemasOf(name)) {
        const char* keyword =
            demand == schema.object->additional_properties ? "additionalProperties" : "properties";
        if (const Verdict verdict = CheckChild(keyword, demand, child)) return verdict;
      }
      if (schema.object->property_names != nullptr &&
          !IsValidName(*schema.object->property_names, name)) {
        return Violation{"propertyNames", &child};
      }
    }
    for (const std::string_view name : schema.object->required) {
      if (!names.contains(name)) return Violation{"required", &value};
    }
    return CheckCount(std::ssize(value), schema.object->property_count, "minProperties",
                      "maxProperties", value);
  }

  // Verdicts are remembered by address, so those on a temporary value are kept apart.
  bool IsValidName(const Schema& schema, const std::string& name) {
    auto others = std::exchange(verdicts_, {});
    const bool is_valid = Passes(schema, Json(name));
    verdicts_ = std::move(others);
    return is_valid;
  }

  Verdict CheckConditions(const Schema::Conditions& conditions, const Json& value) {
    if (conditions.negated != nullptr && Passes(*conditions.negated, value)) {
      return Violation{"not", &value};
    }
    if (conditions.condition != nullptr) {
      const Verdict verdict = Passes(*conditions.condition, value)
                                  ? CheckChild("then", conditions.then, value)
                                  : CheckChild("else", conditions.otherwise, value);
      if (verdict) return verdict;
    }
    if (conditions.contains != nullptr && value.is_array()) {
      const auto is_wanted = [&](const Json& item) { return Passes(*conditions.contains, item); };
      const int64_t count = std::count_if(value.begin(), value.end(), is_wanted);
      return CheckCount(count, conditions.contains_count, count == 0 ? "contains" : "minContains",
                        "maxContains", value);
    }
    const auto spelt = [&](const char* keyword) {
      return conditions.is_spelt_dependencies ? "dependencies" : keyword;
    };
    for (const auto& [name, other] : conditions.dependent_required) {
      if (value.contains(name) && !value.contains(other)) {
        return Violation{spelt("dependentRequired"), &value};
      }
    }
    for (const auto& [name, dependent] : conditions.dependent_schemas) {
      if (!value.contains(name)) continue;
      if (const Verdict verdict = CheckChild(spelt("dependentSchemas"), dependent, value))
        return verdict;
    }
    return std::nullopt;
  }

  static const Schema* UnevaluatedOf(const Schema& schema, const Json& value) {
    if (value.is_object()) return schema.object->unevaluated_properties;
    return value.is_array() && schema.conditions ? schema.conditions->unevaluated_items : nullptr;
  }

  Verdict CheckUnevaluated(const Schema& schema, const Json& value) {
    const Schema* demand = UnevaluatedOf(schema, value);
    if (demand == nullptr) return std::nullopt;
    Evaluated evaluated;
    for (const Schema* applied : AppliedSchemas(schema, value)) {
      if (applied != &schema && UnevaluatedOf(*applied, value) != nullptr) return std::nullopt;
      AddEvaluated(*applied, value, evaluated);
    }
    const char* keyword = value.is_object() ? "unevaluatedProperties" : "unevaluatedItems";
    for (const Json& child : value) {
      if (evaluated.contains(&child)) continue;
      if (const Verdict verdict = CheckChild(keyword, demand, child)) return verdict;
    }
    return std::nullopt;
  }

  // `root`, and the subschemas in its place that `value` has passed.
  std::vector<const Schema*> AppliedSchemas(const Schema& root, const Json& value) {
    std::vector<const Schema*> applied = {&root};
    std::unordered_set<const Schema*> seen;
    const auto add = [&](const Schema* schema) {
      if (schema != nullptr && seen.insert(schema).second && Passes(*schema, value)) {
        applied.push_back(schema);
      }
    };
    for (size_t next = 0; next < applied.size();) {
      const Schema& schema = *applied[next++];
      std::ranges::for_each(schema.all_of, add);
      std::ranges::for_each(schema.any_of, add);
      if (schema.conditions == nullptr) continue;
      const Schema::Conditions& conditions = *schema.conditions;
      if (conditions.condition != nullptr) {
        add(conditions.condition);
        add(Passes(*conditions.condition, value) ? conditions.then : conditions.otherwise);
      }
      for (const auto& [name, dependent] : conditions.dependent_schemas) {
        if (value.contains(name)) add(dependent);
      }
    }
    return applied;
  }

  void AddEvaluated(const Schema& schema, const Json& value, Evaluated& evaluated) {
    const Schema* contains = schema.conditions ? schema.conditions->contains : nullptr;
    for (size_t index = 0; const auto& [name, child] : value.items()) {
      const bool is_evaluated = value.is_object()
                                    ? !schema.object->SchemasOf(name).empty()
                                    : index++ < schema.array->prefix_items.size() ||
                                          schema.array->items != nullptr ||
                                          (contains != nullptr && Passes(*contains, child));
      if (is_evaluated) evaluated.insert(&child);
    }
  }

  const Clock::time_point deadline_ = Clock::now() + kMaxTime;
  std::map<std::pair<const Schema*, const Json*>, Verdict> verdicts_;
  int depth_ = 0;
  bool gave_up_ = false;
};

}  // namespace

bool AllowsConstant(const Schema& schema, const Json& constant) {
  return !CheckShallow(schema, constant);
}

absl::Status Validate(const Schema& schema, const Json& value) {
  Validator validator;
  const Verdict verdict = validator.Check(schema, value);
  if (validator.gave_up()) {
    return absl::AbortedError(absl::StrFormat(
        "cannot be validated within %d s and %d nested subschemas", kMaxTime.count(), kMaxDepth));
  }
  if (!verdict) return absl::OkStatus();
  const std::string path = PathTo(value, verdict->value).value_or("");
  return absl::AbortedError(absl::StrFormat("breaks \"%s\" at %s", std::string(verdict->keyword),
                                            path.empty() ? "its root" : DumpJson(path)));
}

}  // namespace yoke
