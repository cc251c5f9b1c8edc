// The functions that every template can call, other than `namespace`.
#include <ctime>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"

namespace yoke::jinja {
namespace {

constexpr size_t kMaxRange = 100'000;  // As in Jinja's sandbox.

Value Range(const Arguments& arguments) {
  const bool has_start = arguments.positional.size() > 1;
  const int64_t stop = arguments.Need(has_start ? 1 : 0, "stop").integer();
  const int64_t step = arguments.Get(2, "step", Value::Integer(1)).integer();
  if (step == 0) Fail({"the step of a range is zero"});
  Items numbers;
  for (__int128 i = has_start ? arguments.positional[0].integer() : 0;
       step > 0 ? i < stop : i > stop; i += step) {
    if (numbers.size() == kMaxRange) {
      Fail({"a range has more than ", std::to_string(kMaxRange), " numbers"});
    }
    numbers.push_back(Value::Integer(static_cast<int64_t>(i)));
  }
  return Value::List(std::move(numbers));
}

Value MakeDict(const Arguments& arguments) { return Value::Dict(EntriesFrom(arguments)); }

Value RaiseException(const Arguments& arguments) {
  Fail({ToString(arguments.Need(0, "message")).string()});
}

Value FormatNow(const Arguments& arguments) {
  const std::string& format = arguments.Need(0, "format").string();
  Budget::Spend(100 + format.size());
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  char text[1024];
  return Value::String(
      std::string(text, std::strftime(text, sizeof(text), format.c_str(), &local)));
}

}  // namespace

Entries EntriesFrom(const Arguments& arguments) {
  Entries entries;
  const Value first = arguments.Get(0, "");
  if (first.is_dict()) {
    entries = first.entries();
  } else {
    const Value pairs = Iterate(first);
    for (const Value& pair : pairs.items()) {
      if (pair.items().size() != 2) Fail({"a dict is made of pairs"});
      SetEntry(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) SetEntry(entries, name, value);
  return entries;
}

Value FindGlobal(std::string_view name) {
  if (name == "dict") return Value::Function(MakeDict);
  if (name == "raise_exception") return Value::Function(RaiseException);
  if (name == "range") return Value::Function(Range);
  if (name == "strftime_now") return Value::Function(FormatNow);
  return Value::Undefined(name);
}

}  // namespace yoke::jinja
