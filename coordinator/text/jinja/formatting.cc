#include "coordinator/text/jinja/formatting.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <optional>

#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/jinja/strings.h"

namespace yoke::jinja {
namespace {

constexpr int kMaxPrecision = 100;

struct Field {
  char fill = ' ';
  std::optional<Side> padded_side;
  bool plus = false;
  int width = 0;
  std::optional<int> precision;
  char type = 's';
};

bool Consume(std::string_view& text, char expected) {
  if (!text.starts_with(expected)) return false;
  text.remove_prefix(1);
  return true;
}

// Zero if `text` does not start with a number.
int ConsumeNumber(std::string_view& text) {
  int number = 0;
  if (text.starts_with('-')) return number;
  text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), number).ptr -
                     text.data());
  return number;
}

// Reads `[+][0][width][.precision]`.
void ConsumeSizes(std::string_view& text, Field& field) {
  field.plus = Consume(text, '+');
  if (Consume(text, '0')) field.fill = '0';
  field.width = ConsumeNumber(text);
  if (Consume(text, '.')) field.precision = ConsumeNumber(text);
}

std::string Convert(const Value& value, const Field& field) {
  if (field.type == 'r') return Repr(value);
  if (field.type == 's') {
    const Value text = ToString(value);
    if (!field.precision) return text.string();
    return text.string().substr(0, CharacterOffset(text.string(), *field.precision));
  }
  char digits[512];  // Holds the largest double at the greatest precision.
  if (field.type == 'd' || field.type == 'i' || field.type == 'x' || field.type == 'X') {
    const int64_t number = value.is_integral() ? value.integer() : Truncate(value.number());
    const int base = field.type == 'x' || field.type == 'X' ? 16 : 10;
    const std::string text(digits, std::to_chars(digits, std::end(digits), number, base).ptr);
    return field.type == 'X' ? Upper(text) : text;
  }
  const char format[] = {'%', '.', '*', field.type, '\0'};
  if (field.type < 'e' || field.type > 'g') Fail({"the format '", &format[3], "' is unknown"});
  const int precision = std::min(field.precision.value_or(6), kMaxPrecision);
  Budget::Spend(100);
  std::snprintf(digits, sizeof(digits), format, precision, value.number());
  return digits;
}

void Write(const Value& value, const Field& field, Side default_side, TextBuilder& out) {
  std::string text = Convert(value, field);
  if (field.plus && value.is_number() && !text.starts_with('-')) text.insert(text.begin(), '+');
  // Zeros go between the sign and the digits.
  const bool signed_zeros = field.fill == '0' && (text.starts_with('-') || text.starts_with('+'));
  const int sign = signed_zeros ? 1 : 0;
  out << text.substr(0, sign)
      << Pad(text.substr(sign), field.width - sign, {&field.fill, 1},
             field.padded_side.value_or(default_side));
}

// Reads what follows the colon in `{name:>8.2f}`.
Field ParseBraceField(std::string_view text, const Value& value) {
  static constexpr std::string_view kAlignments = "><^";  // In the order of Side.
  Field field;
  if (text.size() > 1 && kAlignments.find(text[1]) != std::string_view::npos) {
    field.fill = text[0];
    text.remove_prefix(1);
  }
  if (!text.empty() && kAlignments.find(text[0]) != std::string_view::npos) {
    field.padded_side = static_cast<Side>(kAlignments.find(text[0]));
    text.remove_prefix(1);
  }
  ConsumeSizes(text, field);
  if (text.size() > 1) Fail({"the format '", text, "' is unknown"});
  if (field.precision && value.is_number()) field.type = 'g';
  if (!text.empty()) field.type = text[0];
  return field;
}

// `inside` is what stands between the braces, and `next` the position that `{}` stands for.
void WriteBraceField(std::string_view inside, const Arguments& arguments, size_t& next,
                     TextBuilder& out) {
  const std::string_view name = inside.substr(0, inside.find_first_of("!:"));
  inside.remove_prefix(name.size());
  std::string_view rest = name;
  const size_t position = name.empty() ? next++ : ConsumeNumber(rest);
  Value value = arguments.Need(rest.empty() ? position : kByName, name);
  if (Consume(inside, '!') && !Consume(inside, 's') && Consume(inside, 'r')) {
    value = Value::String(Repr(value));
  }
  Consume(inside, ':');
  Write(value, ParseBraceField(inside, value), value.is_number() ? Side::kStart : Side::kEnd, out);
}

// Copies `format` up to the first of `marks`, and drops that much from it.
void CopyUntil(std::string_view marks, std::string_view& format, TextBuilder& out) {
  const std::string_view plain = format.substr(0, format.find_first_of(marks));
  out << plain;
  format.remove_prefix(plain.size());
}

}  // namespace

std::string PercentFormat(std::string_view format, const Value& values) {
  Budget::SpendOnText(format.size());
  const bool several = values.is_list() && values.list_kind() == ListKind::kTuple;
  const Value list = several ? values : Value::Tuple({values});
  size_t next = 0;
  TextBuilder out;
  for (CopyUntil("%", format, out); Consume(format, '%'); CopyUntil("%", format, out)) {
    if (Consume(format, '%')) {
      out << "%";
      continue;
    }
    const Value* value = nullptr;
    if (const size_t end = format.starts_with('(') ? format.find(')') : 0; end != 0) {
      value = FindEntry(values.entries(), format.substr(1, end - 1));
      format.remove_prefix(std::min(end, format.size() - 1) + 1);
    } else if (next < list.items().size()) {
      value = &list.items()[next++];
    }
    Field field;
    if (Consume(format, '-')) field.padded_side = Side::kEnd;
    ConsumeSizes(format, field);
    if (value == nullptr || format.empty()) Fail({"a format lacks its argument or its type"});
    field.type = format[0];
    format.remove_prefix(1);
    Write(*value, field, Side::kStart, out);
  }
  if (next < list.items().size() && !values.is_dict()) Fail({"a format has too many arguments"});
  return out.Take();
}

std::string BraceFormat(std::string_view format, const Arguments& arguments) {
  Budget::SpendOnText(format.size());
  size_t next = 0;
  TextBuilder out;
  for (CopyUntil("{}", format, out); !format.empty(); CopyUntil("{}", format, out)) {
    if (format.starts_with("{{") || format.starts_with("}}")) {
      out << format.substr(0, 1);
      format.remove_prefix(2);
      continue;
    }
    const size_t end = format.find('}');
    if (end == 0 || end == std::string_view::npos) Fail({"a format has an unmatched brace"});
    WriteBraceField(format.substr(1, end - 1), arguments, next, out);
    format.remove_prefix(end + 1);
  }
  return out.Take();
}

}  // namespace yoke::jinja
