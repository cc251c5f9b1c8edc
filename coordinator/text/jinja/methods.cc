// The methods of strings, dicts and lists.
#include <algorithm>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/formatting.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

template <std::string (*kConvert)(std::string_view)>
Value CaseMethod(const Value& self, const Arguments& /*arguments*/) {
  return Value::String(kConvert(self.string()));
}

template <bool (*kTest)(std::string_view)>
Value Tested(const Value& self, const Arguments& /*arguments*/) {
  return Value::Boolean(kTest(self.string()));
}

template <bool (*kTest)(char32_t)>
Value ConsistsOf(const Value& self, const Arguments& /*arguments*/) {
  return Value::Boolean(AllCharacters(self.string(), kTest));
}

bool IsAlphanumeric(char32_t code) { return IsLetter(code) || IsDigit(code); }

std::string TitleOfWords(std::string_view text) { return CapitalizeWords(text, IsLetter); }

template <Side kSide>
Value Stripped(const Value& self, const Arguments& arguments) {
  return Value::String(Strip(self.string(), arguments.Get(0, "chars"), kSide));
}

template <Side kSide>
Value Padded(const Value& self, const Arguments& arguments) {
  const Value fill = arguments.Get(1, "fillchar", Value::String(" "));
  return Value::String(
      Pad(self.string(), arguments.Need(0, "width").integer(), fill.string(), kSide));
}

template <Side kSide>
Value Parts(const Value& self, const Arguments& arguments) {
  const int64_t limit = arguments.Get(1, "maxsplit", Value::Integer(-1)).integer();
  return Value::List(Split(self.string(), arguments.Get(0, "sep"), limit, kSide));
}

template <Side kSide>
Value Partition(const Value& self, const Arguments& arguments) {
  const Value separator = Value::String(arguments.Need(0, "sep").string());
  const Items parts = Split(self.string(), separator, 1, kSide);
  if (parts.size() == 2) return Value::Tuple({parts[0], separator, parts[1]});
  const Value empty = Value::String("");
  return Value::Tuple(kSide == Side::kStart ? Items{self, empty, empty}
                                            : Items{empty, empty, self});
}

// The part of `self` that the optional `start` and `end` arguments select.
Value Window(const Value& self, const Arguments& arguments) {
  if (arguments.positional.size() < 2) return self;
  return GetSlice(self, arguments.Get(1, "start"), arguments.Get(2, "end"), {});
}

bool HasAffix(std::string_view text, std::string_view affix, Side side) {
  Budget::SpendOnCopy(affix.size());
  return side == Side::kStart ? text.starts_with(affix) : text.ends_with(affix);
}

template <Side kSide>
Value HasAnyAffix(const Value& self, const Arguments& arguments) {
  const Value text = Window(self, arguments);
  const Value& affixes = arguments.Need(0, "affix");
  const auto has = [&](const Value& affix) {
    return HasAffix(text.string(), affix.string(), kSide);
  };
  return Value::Boolean(affixes.is_list() ? std::ranges::any_of(affixes.items(), has)
                                          : has(affixes));
}

template <Side kSide>
Value WithoutAffix(const Value& self, const Arguments& arguments) {
  const std::string& text = self.string();
  const std::string& affix = arguments.Need(0, "affix").string();
  if (!HasAffix(text, affix, kSide)) return self;
  return Value::String(
      text.substr(kSide == Side::kStart ? affix.size() : 0, text.size() - affix.size()));
}

template <Side kSide>
Value Position(const Value& self, const Arguments& arguments) {
  const Value window = Window(self, arguments);
  const std::string_view text = window.string();
  const std::string& part = arguments.Need(0, "sub").string();
  const size_t at = kSide == Side::kStart ? FindFirst(text, part) : FindLast(text, part);
  if (at == std::string_view::npos) return Value::Integer(-1);
  const size_t skipped = Length(GetSlice(self, {}, arguments.Get(1, "", Value::Integer(0)), {}));
  return Value::Count(skipped + CountCharacters(text.substr(0, at)));
}

template <Side kSide>
Value RequiredPosition(const Value& self, const Arguments& arguments) {
  Value position = Position<kSide>(self, arguments);
  if (position.integer() < 0) Fail({"the substring is not found"});
  return position;
}

Value Occurrences(const Value& self, const Arguments& arguments) {
  const Value text = Window(self, arguments);
  const std::string& part = arguments.Need(0, "sub").string();
  if (part.empty()) return Value::Count(Length(text) + 1);
  return Value::Count((text.string().size() - Replace(text.string(), part, "", -1).size()) /
                      part.size());
}

Value ReplaceMethod(const Value& self, const Arguments& arguments) {
  return Value::String(Replace(self.string(), arguments.Need(0, "old").string(),
                               arguments.Need(1, "new").string(),
                               arguments.Get(2, "count", Value::Integer(-1)).integer()));
}

Value Lines(const Value& self, const Arguments& arguments) {
  return Value::List(SplitLines(self.string(), arguments.Get(0, "keepends").truth()));
}

Value JoinMethod(const Value& self, const Arguments& arguments) {
  return Join(Iterate(arguments.Need(0, "iterable")).items(), self.string());
}

Value FormatMethod(const Value& self, const Arguments& arguments) {
  return Value::String(BraceFormat(self.string(), arguments));
}

Value ZeroFilled(const Value& self, const Arguments& arguments) {
  const std::string& text = self.string();
  const int sign = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  const int64_t width = std::max<int64_t>(arguments.Need(0, "width").integer(), 0);
  return Value::String(text.substr(0, sign) +
                       Pad(text.substr(sign), width - sign, "0", Side::kStart));
}

const BuiltinTable& StringMethods() {
  static const BuiltinTable table = {
      {"capitalize", CaseMethod<Capitalize>},
      {"center", Padded<Side::kBoth>},
      {"count", Occurrences},
      {"endswith", HasAnyAffix<Side::kEnd>},
      {"find", Position<Side::kStart>},
      {"format", FormatMethod},
      {"index", RequiredPosition<Side::kStart>},
      {"isalnum", ConsistsOf<IsAlphanumeric>},
      {"isalpha", ConsistsOf<IsLetter>},
      {"isdigit", ConsistsOf<IsDigit>},
      {"islower", Tested<IsLowerCase>},
      {"isspace", ConsistsOf<IsSpace>},
      {"isupper", Tested<IsUpperCase>},
      {"join", JoinMethod},
      {"ljust", Padded<Side::kEnd>},
      {"lower", CaseMethod<Lower>},
      {"lstrip", Stripped<Side::kStart>},
      {"partition", Partition<Side::kStart>},
      {"removeprefix", WithoutAffix<Side::kStart>},
      {"removesuffix", WithoutAffix<Side::kEnd>},
      {"replace", ReplaceMethod},
      {"rfind", Position<Side::kEnd>},
      {"rindex", RequiredPosition<Side::kEnd>},
      {"rjust", Padded<Side::kStart>},
      {"rpartition", Partition<Side::kEnd>},
      {"rsplit", Parts<Side::kEnd>},
      {"rstrip", Stripped<Side::kEnd>},
      {"split", Parts<Side::kStart>},
      {"splitlines", Lines},
      {"startswith", HasAnyAffix<Side::kStart>},
      {"strip", Stripped<Side::kBoth>},
      {"title", CaseMethod<TitleOfWords>},
      {"upper", CaseMethod<Upper>},
      {"zfill", ZeroFilled},
  };
  return table;
}

Value Itself(const Value& self, const Arguments& /*arguments*/) { return self; }

Value DictGet(const Value& self, const Arguments& arguments) {
  const Value* found = FindEntry(self.entries(), arguments.Need(0, "key"));
  return found != nullptr ? *found : arguments.Get(1, "default", Value::None());
}

Value DictItems(const Value& self, const Arguments& /*arguments*/) {
  return Value::List(EntryTuples(self.entries()));
}

Value DictKeys(const Value& self, const Arguments& /*arguments*/) { return Iterate(self); }

Value DictValues(const Value& self, const Arguments& /*arguments*/) {
  Items values;
  for (const auto& entry : self.entries()) values.push_back(entry.second);
  return Value::List(std::move(values));
}

const BuiltinTable& DictMethods() {
  static const BuiltinTable table = {
      {"copy", Itself},   {"get", DictGet},       {"items", DictItems},
      {"keys", DictKeys}, {"values", DictValues},
  };
  return table;
}

Value ListCount(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.Need(0, "value");
  return Value::Integer(std::ranges::count_if(
      self.items(), [&](const Value& item) { return IsEqual(item, wanted); }));
}

Value ListIndex(const Value& self, const Arguments& arguments) {
  const Value& wanted = arguments.Need(0, "value");
  const auto found =
      std::ranges::find_if(self.items(), [&](const Value& item) { return IsEqual(item, wanted); });
  if (found == self.items().end()) Fail({Repr(wanted), " is not in the list"});
  return Value::Integer(found - self.items().begin());
}

const BuiltinTable& ListMethods() {
  static const BuiltinTable table = {{"copy", Itself}, {"count", ListCount}, {"index", ListIndex}};
  return table;
}

}  // namespace

Value BindMethod(const Value& value, std::string_view name) {
  if (!value.is_string() && !value.is_dict() && !value.is_list()) return {};
  const BuiltinTable& table = value.is_string() ? StringMethods()
                              : value.is_dict() ? DictMethods()
                                                : ListMethods();
  Budget::SpendOnCopy(name.size());
  const auto found = table.find(name);
  if (found == table.end()) return {};
  const Builtin method = found->second;
  return Value::Function(
      [value, method](const Arguments& arguments) { return method(value, arguments); },
      value.nesting());
}

}  // namespace yoke::jinja
