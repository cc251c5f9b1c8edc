// The filters that take one value.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "coordinator/text/jinja/builtins.h"
#include "coordinator/text/jinja/formatting.h"
#include "coordinator/text/jinja/json.h"
#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

template <std::string (*kConvert)(std::string_view)>
Value Converted(const Value& value, const Arguments& /*arguments*/) {
  return Value::String(kConvert(ToString(value).string()));
}

std::string Title(std::string_view text) {
  return CapitalizeWords(text, [](char32_t code) {
    return !IsSpace(code) && std::u32string_view(U"-({[<").find(code) == std::string_view::npos;
  });
}

Value AsString(const Value& value, const Arguments& /*arguments*/) { return ToString(value); }

Value Safe(const Value& value, const Arguments& /*arguments*/) {
  return Value::Markup(ToString(value).string());
}

Value Escaped(const Value& value, const Arguments& /*arguments*/) {
  return value.is_markup() ? value : Value::Markup(EscapeHtml(ToString(value).string()));
}

Value Trimmed(const Value& value, const Arguments& arguments) {
  return Value::String(Strip(ToString(value).string(), arguments.Get(0, "chars"), Side::kBoth));
}

Value Centered(const Value& value, const Arguments& arguments) {
  const int64_t width = arguments.Get(0, "width", Value::Integer(80)).integer();
  return Value::String(Pad(ToString(value).string(), width, " ", Side::kBoth));
}

Value Replaced(const Value& value, const Arguments& arguments) {
  const Value count = arguments.Get(2, "count");
  return Value::String(Replace(
      ToString(value).string(), ToString(arguments.Need(0, "old")).string(),
      ToString(arguments.Need(1, "new")).string(), count.is_absent() ? -1 : count.integer()));
}

Value Formatted(const Value& value, const Arguments& arguments) {
  const Value values =
      arguments.named.empty() ? Value::Tuple(arguments.positional) : Value::Dict(arguments.named);
  return Value::String(PercentFormat(ToString(value).string(), values));
}

// A string, or a number of spaces.
std::string Indentation(const Value& width) {
  return width.is_string() ? width.string() : Pad("", width.integer(), " ", Side::kStart);
}

Value Indented(const Value& value, const Arguments& arguments) {
  const std::string indentation = Indentation(arguments.Get(0, "width", Value::Integer(4)));
  const bool blank = arguments.Get(2, "blank").truth();
  const Items lines = SplitLines(value.string() + "\n", /*keep_ends=*/false);
  TextBuilder out;
  if (arguments.Get(1, "first").truth()) out << indentation;
  for (const Value& line : lines) {
    if (&line != lines.data()) out << "\n" << (blank || line.truth() ? indentation : "");
    out << line.string();
  }
  return Value::String(out.Take());
}

Value Truncated(const Value& value, const Arguments& arguments) {
  const Value length = arguments.Get(0, "length", Value::Integer(255));
  const Value end = arguments.Get(2, "end", Value::String("..."));
  const Value longest =
      Apply(Operator::kAdd, length, arguments.Get(3, "leeway", Value::Integer(5)));
  if (!IsLess(longest, Value::Count(Length(value)))) return value;
  Value kept =
      GetSlice(value, {}, Apply(Operator::kSubtract, length, Value::Count(Length(end))), {});
  if (!arguments.Get(1, "killwords").truth()) {
    kept = Split(kept.string(), Value::String(" "), 1, Side::kEnd).front();
  }
  return Apply(Operator::kAdd, kept, end);
}

Value ToJson(const Value& value, const Arguments& arguments) {
  JsonStyle style;
  style.ensure_ascii = arguments.Get(0, "ensure_ascii").truth();
  style.sort_keys = arguments.Get(3, "sort_keys").truth();
  if (const Value indent = arguments.Get(1, "indent"); !indent.is_absent()) {
    style.indent = Indentation(indent);
    style.item_separator = ",";
  }
  if (const Value separators = arguments.Get(2, "separators"); !separators.is_absent()) {
    style.item_separator = GetItem(separators, Value::Integer(0)).string();
    style.key_separator = GetItem(separators, Value::Integer(1)).string();
  }
  return Value::String(WriteJson(value, style));
}

Value ParsedJson(const Value& value, const Arguments& /*arguments*/) {
  return ParseJson(value.string());
}

// `format` is a base for integers.
template <typename Number, typename Format>
std::optional<Number> ParseNumber(const Value& value, Format format) {
  if (!value.is_string()) return std::nullopt;
  std::string_view text = Strip(value.string(), {}, Side::kBoth);
  Budget::SpendOnText(text.size());
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, format);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::optional<double> ToNumber(const Value& value) {
  if (value.is_number() || value.is_undefined()) return value.number();
  return ParseNumber<double>(value, std::chars_format::general);
}

Value AsFloat(const Value& value, const Arguments& arguments) {
  const std::optional<double> number = ToNumber(value);
  return number ? Value::Float(*number) : arguments.Get(0, "default", Value::Float(0));
}

Value AsInteger(const Value& value, const Arguments& arguments) {
  if (value.is_integral()) return Value::Integer(value.integer());
  const int64_t base =
      std::clamp<int64_t>(arguments.Get(1, "base", Value::Integer(10)).integer(), 2, 36);
  if (const auto exact = ParseNumber<int64_t>(value, static_cast<int>(base))) {
    return Value::Integer(*exact);
  }
  const std::optional<double> number = ToNumber(value);
  if (!number || !std::isfinite(*number)) return arguments.Get(0, "default", Value::Integer(0));
  return Value::Integer(Truncate(*number));
}

Value Absolute(const Value& value, const Arguments& /*arguments*/) {
  return Apply(Operator::kMultiply, value, Value::Integer(std::signbit(value.number()) ? -1 : 1));
}

Value Rounded(const Value& value, const Arguments& arguments) {
  const Value precision = arguments.Get(0, "precision", Value::Integer(0));
  const int places = static_cast<int>(std::clamp<int64_t>(precision.integer(), -30, 30));
  const Value method = arguments.Get(1, "method", Value::String("common"));
  const double scale = std::pow(10.0, places);
  const double scaled = value.number() * scale;
  if (method.string() == "ceil") return Value::Float(std::ceil(scaled) / scale);
  if (method.string() == "floor") return Value::Float(std::floor(scaled) / scale);
  if (places < 0) {
    const double rounded = std::nearbyint(scaled) * std::pow(10.0, -places);
    return value.is_integral() ? Value::Integer(Truncate(rounded)) : Value::Float(rounded);
  }
  if (value.is_integral()) return value;
  // Decimal digits round the exact value, where scaling would round twice.
  const std::string format = "%." + std::to_string(places) + "f";
  return AsFloat(Value::String(PercentFormat(format, value)), {});
}

Value OrDefault(const Value& value, const Arguments& arguments) {
  const bool missing = arguments.Get(1, "boolean").truth() ? !value.truth() : value.is_undefined();
  return missing ? arguments.Get(0, "default_value", Value::String("")) : value;
}

Value LengthOf(const Value& value, const Arguments& /*arguments*/) {
  return Value::Count(Length(value));
}

const BuiltinTable& ValueFilters() {
  static const BuiltinTable table = {
      {"abs", Absolute},
      {"capitalize", Converted<Capitalize>},
      {"center", Centered},
      {"count", LengthOf},
      {"d", OrDefault},
      {"default", OrDefault},
      {"e", Escaped},
      {"escape", Escaped},
      {"float", AsFloat},
      {"format", Formatted},
      {"from_json", ParsedJson},  // Not in Transformers, but DeepSeek's templates use it.
      {"indent", Indented},
      {"int", AsInteger},
      {"length", LengthOf},
      {"lower", Converted<Lower>},
      {"replace", Replaced},
      {"round", Rounded},
      {"safe", Safe},
      {"string", AsString},
      {"title", Converted<Title>},
      {"tojson", ToJson},
      {"trim", Trimmed},
      {"truncate", Truncated},
      {"upper", Converted<Upper>},
  };
  return table;
}

}  // namespace

Value ApplyFilter(std::string_view name, const Value& value, const Arguments& arguments) {
  const Descent descent;
  for (const BuiltinTable* table : {&ValueFilters(), &ListFilters()}) {
    if (const auto found = table->find(name); found != table->end()) {
      return found->second(value, arguments);
    }
  }
  Fail({"there is no filter named '", name, "'"});
}

}  // namespace yoke::jinja
