// What several subschemas together demand of one value, as far as a grammar can use it.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "coordinator/grammar/number_rules.h"
#include "coordinator/grammar/schema.h"

namespace yoke {

// Subschemas of one document that a value must all satisfy. With none, any value does.
using Conjunction = std::vector<const Schema*>;

// Replaces $ref and allOf with what they lead to, and sorts, so that equal demands compare equal.
// Subtracts the subschemas that it visits from `steps`.
Conjunction Flatten(Conjunction conjunction, int64_t& steps);

// Multiplies the unions of a flat conjunction out, into flat conjunctions without any. Where that
// gives too many, it drops unions, which allows more values. Absent if `steps` runs out.
std::optional<std::vector<Conjunction>> Alternatives(const Conjunction& conjunction,
                                                     int64_t& steps);

// The merged keywords of a flat conjunction without unions.
struct Shape {
  explicit Shape(Conjunction conjunction);

  Conjunction OfItem(size_t index) const;
  Conjunction OfProperty(std::string_view name) const;

  Conjunction parts;
  uint8_t types = kAnyType;
  const Schema* enumerated = nullptr;  // A part with constants.
  NumberShape number;
  CountRange length, item_count, property_count;
  const Pattern* pattern = nullptr;  // One of the patterns, or else of the formats.
  size_t prefix_items = 0;
};

}  // namespace yoke
