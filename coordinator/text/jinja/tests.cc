// What may follow `is`.
#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

using Test = bool (*)(const Value& value, const Arguments& arguments);
using Type = Value::Type;

template <Type kType>
bool HasType(const Value& value, const Arguments& /*arguments*/) {
  return value.type() == kType;
}

template <Operator kRelation>
bool Relates(const Value& value, const Arguments& arguments) {
  return Apply(kRelation, value, arguments.Need(0, "other")).truth();
}

template <bool kTruth>
bool IsExactly(const Value& value, const Arguments& /*arguments*/) {
  return value.IsSame(Value::Boolean(kTruth));
}

template <int kRemainder>
bool HasParity(const Value& value, const Arguments& /*arguments*/) {
  return IsEqual(Apply(Operator::kModulo, value, Value::Integer(2)), Value::Integer(kRemainder));
}

template <bool (*kTest)(std::string_view)>
bool HasCase(const Value& value, const Arguments& /*arguments*/) {
  return kTest(ToString(value).string());
}

bool IsDivisible(const Value& value, const Arguments& arguments) {
  return !Apply(Operator::kModulo, value, arguments.Need(0, "num")).truth();
}

bool IsDefined(const Value& value, const Arguments& /*arguments*/) { return !value.is_undefined(); }

bool IsNumber(const Value& value, const Arguments& /*arguments*/) { return value.is_number(); }

// Jinja's undefined value has a length and can be iterated over and called, if only to fail.
bool IsIterable(const Value& value, const Arguments& /*arguments*/) {
  return value.is_string() || value.is_list() || value.is_dict() || value.is_undefined();
}

bool IsSequence(const Value& value, const Arguments& arguments) {
  return value.is_list() ? value.list_kind() != ListKind::kGenerator : IsIterable(value, arguments);
}

bool IsCallable(const Value& value, const Arguments& /*arguments*/) {
  return value.is_undefined() || (value.is_object() && value.object().callable());
}

bool IsSameAs(const Value& value, const Arguments& arguments) {
  return value.IsSame(arguments.Need(0, "other"));
}

}  // namespace

bool ApplyTest(std::string_view name, const Value& value, const Arguments& arguments) {
  static const std::unordered_map<std::string_view, Test> table = {
      {"!=", Relates<Operator::kNotEqual>},
      {"<", Relates<Operator::kLess>},
      {"<=", Relates<Operator::kLessOrEqual>},
      {"==", Relates<Operator::kEqual>},
      {">", Relates<Operator::kGreater>},
      {">=", Relates<Operator::kGreaterOrEqual>},
      {"boolean", HasType<Type::kBoolean>},
      {"callable", IsCallable},
      {"defined", IsDefined},
      {"divisibleby", IsDivisible},
      {"eq", Relates<Operator::kEqual>},
      {"equalto", Relates<Operator::kEqual>},
      {"even", HasParity<0>},
      {"false", IsExactly<false>},
      {"float", HasType<Type::kFloat>},
      {"ge", Relates<Operator::kGreaterOrEqual>},
      {"greaterthan", Relates<Operator::kGreater>},
      {"gt", Relates<Operator::kGreater>},
      {"in", Relates<Operator::kIn>},
      {"integer", HasType<Type::kInteger>},
      {"iterable", IsIterable},
      {"le", Relates<Operator::kLessOrEqual>},
      {"lessthan", Relates<Operator::kLess>},
      {"lower", HasCase<IsLowerCase>},
      {"lt", Relates<Operator::kLess>},
      {"mapping", HasType<Type::kDict>},
      {"ne", Relates<Operator::kNotEqual>},
      {"none", HasType<Type::kNone>},
      {"number", IsNumber},
      {"odd", HasParity<1>},
      {"sameas", IsSameAs},
      {"sequence", IsSequence},
      {"string", HasType<Type::kString>},
      {"true", IsExactly<true>},
      {"undefined", HasType<Type::kUndefined>},
      {"upper", HasCase<IsUpperCase>},
  };
  const auto found = table.find(name);
  if (found == table.end()) Fail({"there is no test named '", name, "'"});
  return found->second(value, arguments);
}

}  // namespace yoke::jinja
