#include "coordinator/text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/formatting.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

[[noreturn]] void Mismatch(std::string_view verb, const Value& left, const Value& right) {
  if (left.is_undefined()) left.Reject("an operand");
  if (right.is_undefined()) right.Reject("an operand");
  Fail({"cannot ", verb, " ", left.type_name(), " and ", right.type_name()});
}

int64_t Narrow(__int128 number) {
  if (number < INT64_MIN || number > INT64_MAX) Fail({"an integer overflows 64 bits"});
  return static_cast<int64_t>(number);
}

int64_t IntegerPower(__int128 base, int64_t exponent) {
  int64_t power = 1;
  for (; exponent > 0; --exponent) {
    Budget::Spend(1);
    power = Narrow(power * base);
  }
  return power;
}

// The remainder that has the divisor's sign.
template <typename Number>
Number FloorRemainder(Number remainder, Number divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

int64_t IntegerArithmetic(Operator op, __int128 a, __int128 b) {
  if (op == Operator::kAdd) return Narrow(a + b);
  if (op == Operator::kSubtract) return Narrow(a - b);
  if (op == Operator::kMultiply) return Narrow(a * b);
  if (op == Operator::kPower) return IntegerPower(a, Narrow(b));
  const __int128 remainder = FloorRemainder(a % b, b);
  return Narrow(op == Operator::kModulo ? remainder : (a - remainder) / b);
}

double FloatArithmetic(Operator op, double a, double b) {
  if (op == Operator::kAdd) return a + b;
  if (op == Operator::kSubtract) return a - b;
  if (op == Operator::kMultiply) return a * b;
  if (op == Operator::kDivide) return a / b;
  if (op == Operator::kPower) return std::pow(a, b);
  const double remainder = FloorRemainder(std::fmod(a, b), b);
  return op == Operator::kModulo ? remainder : std::round((a - remainder) / b);
}

Value Arithmetic(Operator op, const Value& left, const Value& right) {
  if (!left.is_number() || !right.is_number()) Mismatch("do arithmetic on", left, right);
  const bool divides =
      op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  if (divides && right.number() == 0) Fail({"division by zero"});
  const bool fraction = op == Operator::kDivide || (op == Operator::kPower && right.number() < 0);
  if (left.is_integral() && right.is_integral() && !fraction) {
    return Value::Integer(IntegerArithmetic(op, left.integer(), right.integer()));
  }
  return Value::Float(FloatArithmetic(op, left.number(), right.number()));
}

Value Concatenate(const Value& left, const Value& right) {
  TextBuilder text;
  Print(left, text);
  Print(right, text);
  return Value::String(text.Take());
}

Value Add(const Value& left, const Value& right) {
  if (left.is_string() && right.is_string()) {
    if (!left.is_markup() && !right.is_markup()) return Concatenate(left, right);
    const auto safe = [](const Value& text) {
      return text.is_markup() ? text.string() : EscapeHtml(text.string());
    };
    return Value::Markup(safe(left) + safe(right));
  }
  if (left.is_list() && right.is_list()) {
    Items items = left.items();
    items.insert(items.end(), right.items().begin(), right.items().end());
    return Value::List(std::move(items), left.list_kind());
  }
  if (!left.is_number() || !right.is_number()) Mismatch("add", left, right);
  return Arithmetic(Operator::kAdd, left, right);
}

Value Repeat(const Value& sequence, int64_t times) {
  if (sequence.is_string()) {
    TextBuilder text;
    text.Repeat(sequence.string(), times);
    return Value::String(text.Take());
  }
  const Items& once = sequence.items();
  times = once.empty() ? 0 : std::max<int64_t>(times, 0);
  Charge().Add(times, once.size() * sizeof(Value));
  Items items;
  for (int64_t i = 0; i < times; ++i) items.insert(items.end(), once.begin(), once.end());
  return Value::List(std::move(items), sequence.list_kind());
}

Value Multiply(const Value& left, const Value& right) {
  if (left.is_string() || left.is_list()) return Repeat(left, right.integer());
  if (right.is_string() || right.is_list()) return Repeat(right, left.integer());
  return Arithmetic(Operator::kMultiply, left, right);
}

bool Contains(const Value& container, const Value& part) {
  if (container.is_dict()) return FindEntry(container.entries(), part) != nullptr;
  if (container.is_string()) {
    return FindFirst(container.string(), part.string()) != std::string::npos;
  }
  const Value list = Iterate(container);
  return std::ranges::any_of(list.items(), [&](const Value& item) { return IsEqual(item, part); });
}

bool IsSameText(std::string_view left, std::string_view right) {
  Budget::SpendOnCopy(left.size() == right.size() ? left.size() : 0);
  return left == right;
}

bool HaveEqualEntries(const Entries& left, const Entries& right) {
  return left.size() == right.size() && std::ranges::all_of(left, [&](const auto& entry) {
           const Value* other = FindEntry(right, entry.first);
           return other != nullptr && IsEqual(entry.second, *other);
         });
}

Value CharacterRange(std::string_view text, size_t start, size_t count) {
  text.remove_prefix(CharacterOffset(text, start));
  return Value::String(text.substr(0, CharacterOffset(text, count)));
}

Value FindItem(const Value& value, const Value& key) {
  if (value.is_dict()) {
    const Value* found = FindEntry(value.entries(), key);
    return found != nullptr ? *found : Value();
  }
  if (!key.is_integral() || (!value.is_list() && !value.is_string())) return {};
  const auto size = static_cast<int64_t>(Length(value));
  const int64_t index = key.integer() < 0 ? key.integer() + size : key.integer();
  if (index < 0 || index >= size) return {};
  return value.is_list() ? value.items()[index] : CharacterRange(value.string(), index, 1);
}

Value FindAttribute(const Value& value, std::string_view name) {
  return value.is_object() ? value.object().Attribute(name) : BindMethod(value, name);
}

}  // namespace

Value Apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kAdd:
      return Add(left, right);
    case Operator::kMultiply:
      return Multiply(left, right);
    case Operator::kModulo:
      if (left.is_string()) return Value::String(PercentFormat(left.string(), right));
      return Arithmetic(op, left, right);
    case Operator::kConcatenate:
      return Concatenate(left, right);
    case Operator::kEqual:
      return Value::Boolean(IsEqual(left, right));
    case Operator::kNotEqual:
      return Value::Boolean(!IsEqual(left, right));
    case Operator::kLess:
      return Value::Boolean(IsLess(left, right));
    case Operator::kLessOrEqual:
      return Value::Boolean(IsLess(left, right) || IsEqual(left, right));
    case Operator::kGreater:
      return Apply(Operator::kLess, right, left);
    case Operator::kGreaterOrEqual:
      return Apply(Operator::kLessOrEqual, right, left);
    case Operator::kIn:
      return Value::Boolean(Contains(right, left));
    case Operator::kNotIn:
      return Value::Boolean(!Contains(right, left));
    default:
      return Arithmetic(op, left, right);
  }
}

bool IsEqual(const Value& left, const Value& right) {
  Budget::Spend(1);
  if (left.is_integral() && right.is_integral()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.type() != right.type()) return false;
  if (left.is_string()) return IsSameText(left.string(), right.string());
  if (left.is_dict()) return HaveEqualEntries(left.entries(), right.entries());
  if (left.is_list()) {
    return left.list_kind() == right.list_kind() &&
           std::ranges::equal(left.items(), right.items(), IsEqual);
  }
  return left.is_absent() || left.IsSame(right);
}

bool IsLess(const Value& left, const Value& right) {
  Budget::Spend(1);
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) {
    Budget::SpendOnCopy(std::min(left.string().size(), right.string().size()));
    return left.string() < right.string();
  }
  if (!left.is_list() || !right.is_list()) Mismatch("order", left, right);
  const auto [a, b] = std::ranges::mismatch(left.items(), right.items(), IsEqual);
  return b != right.items().end() && (a == left.items().end() || IsLess(*a, *b));
}

int64_t Truncate(double number) {
  if (!(std::abs(number) < 0x1p63)) Fail({FloatRepr(number), " does not fit an integer"});
  return static_cast<int64_t>(number);
}

const Value* FindEntry(const Entries& entries, const Value& key) {
  if (key.is_string()) return FindEntry(entries, key.string());
  for (const auto& entry : entries) {
    if (IsEqual(entry.first, key)) return &entry.second;
  }
  return nullptr;
}

const Value* FindEntry(const Entries& entries, std::string_view key) {
  Budget::Spend(entries.size() / 4);
  for (const auto& [name, value] : entries) {
    if (name.is_string() && name.string().size() == key.size() && IsSameText(name.string(), key)) {
      return &value;
    }
  }
  return nullptr;
}

void SetEntry(Entries& entries, Value key, Value value) {
  if (const Value* existing = FindEntry(entries, key)) {
    *const_cast<Value*>(existing) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

size_t Length(const Value& value) {
  if (value.is_string()) return CountCharacters(value.string());
  if (value.is_dict()) return value.entries().size();
  return value.is_undefined() ? 0 : value.items().size();
}

Value Iterate(const Value& value) {
  if (value.is_list()) return value;
  if (value.is_string()) return Value::List(SplitCharacters(value.string()));
  if (value.is_undefined()) return Value::List({});
  if (!value.is_dict()) value.Reject("something to iterate over");
  Items keys;
  for (const auto& entry : value.entries()) keys.push_back(entry.first);
  return Value::List(std::move(keys));
}

Items EntryTuples(const Entries& entries) {
  Items tuples;
  for (const auto& [key, value] : entries) tuples.push_back(Value::Tuple({key, value}));
  return tuples;
}

Value GetAttribute(const Value& value, std::string_view name) {
  if (value.is_undefined()) value.Reject("a value with attributes");
  if (Value found = FindAttribute(value, name); !found.is_undefined()) return found;
  const Value* entry = value.is_dict() ? FindEntry(value.entries(), name) : nullptr;
  return entry != nullptr ? *entry : Value::Undefined(name);
}

Value GetItem(const Value& value, const Value& key) {
  if (value.is_undefined()) value.Reject("a value with items");
  Value found = FindItem(value, key);
  if (found.is_undefined() && key.is_string()) return FindAttribute(value, key.string());
  return found;
}

Value GetSlice(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!value.is_string() && !value.is_list()) value.Reject("a list or a string");
  const auto size = static_cast<int64_t>(Length(value));
  const int64_t stride = step.is_absent() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) Fail({"the step of a slice is zero"});
  const int64_t low = stride > 0 ? 0 : -1;
  const int64_t high = low + size;
  const auto bound = [&](const Value& index, int64_t fallback) {
    if (index.is_absent()) return fallback;
    return std::clamp(index.integer() < 0 ? index.integer() + size : index.integer(), low, high);
  };
  const int64_t first = bound(start, stride > 0 ? low : high);
  const int64_t last = bound(stop, stride > 0 ? high : low);
  if (value.is_string() && stride == 1) {
    return CharacterRange(value.string(), first, std::max<int64_t>(last - first, 0));
  }

  const Value list = Iterate(value);
  Items items;
  for (int64_t i = first; stride > 0 ? i < last : i > last; i += stride) {
    items.push_back(list.items()[i]);
  }
  if (value.is_list()) return Value::List(std::move(items), value.list_kind());
  return Join(items, "");
}

}  // namespace yoke::jinja
