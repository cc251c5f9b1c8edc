#include "coordinator/grammar/schema.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace yoke {

JsonType TypeOf(const nlohmann::ordered_json& value) {
  if (value.is_number()) {
    return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  }
  if (value.is_boolean()) return kBoolean;
  if (value.is_string()) return kString;
  if (value.is_array()) return kArray;
  return value.is_object() ? kObject : kNull;
}

void CountRange::Intersect(CountRange other) {
  min = std::max(min, other.min);
  max = std::min(max, other.max);
}

void NumberRange::Intersect(const NumberRange& other) {
  if (other.low && !(low && NumberRange{.low = other.low}.Contains(low->value))) low = other.low;
  if (other.high && !(high && NumberRange{.high = other.high}.Contains(high->value))) {
    high = other.high;
  }
}

bool NumberRange::Contains(long double value) const {
  return (!low || (low->is_exclusive ? value > low->value : value >= low->value)) &&
         (!high || (high->is_exclusive ? value < high->value : value <= high->value));
}

std::vector<const Schema*> Schema::ObjectKeywords::SchemasOf(std::string_view name) const {
  std::vector<const Schema*> schemas;
  const auto name_at = [&](int index) { return properties[index].first; };
  const auto found = std::ranges::lower_bound(properties_by_name, name, {}, name_at);
  if (found != properties_by_name.end() && name_at(*found) == name) {
    schemas.push_back(properties[*found].second);
  }
  for (const auto& [name_pattern, schema] : pattern_properties) {
    if (name_pattern->Finds(name)) schemas.push_back(schema);
  }
  if (schemas.empty() && additional_properties != nullptr) schemas.push_back(additional_properties);
  return schemas;
}

}  // namespace yoke
