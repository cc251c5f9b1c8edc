#include "coordinator/text/jinja/printing.h"

#include <utf8proc.h>

#include <charconv>
#include <cmath>
#include <cstdio>

#include "coordinator/text/utf8.h"

namespace yoke::jinja {
namespace {

bool IsPrintable(char32_t code) {
  const char category = utf8proc_category_string(static_cast<int32_t>(code))[0];
  return code == ' ' || (category != 'C' && category != 'Z');
}

std::string Escape(char32_t code) {
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code == '\t') return "\\t";
  char escape[16];
  const char* format = code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x";
  std::snprintf(escape, sizeof(escape), format, static_cast<unsigned>(code));
  return escape;
}

void PrintQuoted(std::string_view text, TextBuilder& out) {
  const bool has_single = text.find('\'') != std::string_view::npos;
  const std::string_view quote =
      has_single && text.find('"') == std::string_view::npos ? "\"" : "'";
  out << quote;
  while (!text.empty()) {
    const Utf8Character next = FirstCharacter(text);
    const std::string_view bytes = text.substr(0, next.size);
    if (bytes == quote || bytes == "\\") out << "\\";
    if (IsPrintable(next.code)) {
      out << bytes;
    } else {
      out << Escape(next.code);
    }
    text.remove_prefix(next.size);
  }
  out << quote;
}

void PrintRepr(const Value& value, TextBuilder& out) {
  if (value.is_string()) {
    PrintQuoted(value.string(), out);
  } else if (value.is_undefined()) {
    out << "Undefined";
  } else {
    Print(value, out);
  }
}

void PrintList(const Value& list, TextBuilder& out) {
  const bool tuple = list.list_kind() == ListKind::kTuple;
  out << (tuple ? "(" : "[");
  std::string_view separator;
  for (const Value& item : list.items()) {
    PrintRepr(item, out << separator);
    separator = ", ";
  }
  out << (!tuple ? "]" : list.items().size() == 1 ? ",)" : ")");
}

void PrintDict(const Entries& entries, TextBuilder& out) {
  out << "{";
  std::string_view separator;
  for (const auto& [key, value] : entries) {
    PrintRepr(key, out << separator);
    PrintRepr(value, out << ": ");
    separator = ", ";
  }
  out << "}";
}

}  // namespace

void Print(const Value& value, TextBuilder& out) {
  switch (value.type()) {
    case Value::Type::kUndefined:
      break;
    case Value::Type::kNone:
      out << "None";
      break;
    case Value::Type::kBoolean:
      out << (value.truth() ? "True" : "False");
      break;
    case Value::Type::kInteger:
      out << std::to_string(value.integer());
      break;
    case Value::Type::kFloat:
      out << FloatRepr(value.number());
      break;
    case Value::Type::kString:
      out << value.string();
      break;
    case Value::Type::kList:
      PrintList(value, out);
      break;
    case Value::Type::kDict:
      PrintDict(value.entries(), out);
      break;
    case Value::Type::kObject:
      out << "<" << value.type_name() << ">";
      break;
  }
}

Value ToString(const Value& value) {
  if (value.is_string()) return value;
  TextBuilder out;
  Print(value, out);
  return Value::String(out.Take());
}

Value Join(const Items& items, std::string_view separator) {
  TextBuilder out;
  for (const Value& item : items) Print(item, out << (&item == items.data() ? "" : separator));
  return Value::String(out.Take());
}

std::string Repr(const Value& value) {
  TextBuilder out;
  PrintRepr(value, out);
  return out.Take();
}

std::string FloatRepr(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  const double size = std::abs(value);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  char digits[32];
  char* end = std::to_chars(std::begin(digits), std::end(digits), value,
                            fixed ? std::chars_format::fixed : std::chars_format::scientific)
                  .ptr;
  std::string text(digits, end);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

}  // namespace yoke::jinja
