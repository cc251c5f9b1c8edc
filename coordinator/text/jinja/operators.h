// Python's operators, and its ways into containers.
#pragma once

#include <cstdint>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

enum class Operator : uint8_t {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// Integers have 64 bits, and overflow is an error.
Value Apply(Operator op, const Value& left, const Value& right);

bool IsEqual(const Value& left, const Value& right);
bool IsLess(const Value& left, const Value& right);
int64_t Truncate(double number);

const Value* FindEntry(const Entries& entries, const Value& key);
const Value* FindEntry(const Entries& entries, std::string_view key);
void SetEntry(Entries& entries, Value key, Value value);

size_t Length(const Value& value);
// What a loop over `value` visits, as a list: items, characters or keys.
Value Iterate(const Value& value);
// The (key, value) tuples of a dict.
Items EntryTuples(const Entries& entries);

// `value.name` prefers a method to an item, and `value[key]` an item to a method. Either is
// undefined if there is neither. `name` must outlive the result.
Value GetAttribute(const Value& value, std::string_view name);
Value GetItem(const Value& value, const Value& key);
// `value[start:stop:step]`, of which any may be absent.
Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step);

}  // namespace yoke::jinja
