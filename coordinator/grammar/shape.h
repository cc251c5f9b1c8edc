// What several subschemas together demand of one value, as far as a grammar can use it.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>
#include <vector>

#include "coordinator/grammar/number_rules.h"
#include "coordinator/grammar/schema.h"

namespace yoke {

// Bounds the work of merging subschemas, which can be exponential. The clock is for patterns, whose
// cost cannot be counted in advance.
class WorkBudget {
 public:
  void Spend(int64_t steps) { steps_ -= steps; }
  bool is_spent() const { return steps_ <= 0 || std::chrono::steady_clock::now() > deadline_; }

 private:
  int64_t steps_ = 2'000'000;
  std::chrono::steady_clock::time_point deadline_ =
      std::chrono::steady_clock::now() + std::chrono::seconds(3);
};

// Subschemas of one document that a value must all satisfy. With none, any value does.
using Conjunction = std::vector<const Schema*>;

// Replaces $ref and allOf with what they lead to, and sorts, so that equal demands compare equal.
Conjunction Flatten(Conjunction conjunction, WorkBudget& budget);

// Multiplies the unions of a flat conjunction out, into flat conjunctions without any. Where that
// gives too many, it drops unions, which allows more values. Absent if `budget` runs out.
std::optional<std::vector<Conjunction>> Alternatives(const Conjunction& conjunction,
                                                     WorkBudget& budget);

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
