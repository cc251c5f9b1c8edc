#include "coordinator/text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "coordinator/text/utf8.h"

namespace yoke::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// Calls `visit(code, bytes)` on each character.
template <typename Visitor>
void ForEachCharacter(std::string_view text, const Visitor& visit) {
  Budget::SpendOnText(text.size());
  while (!text.empty()) {
    const Utf8Character next = FirstCharacter(text);
    visit(next.code, text.substr(0, next.size));
    text.remove_prefix(next.size);
  }
}

bool StartsCharacter(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) != 0x80; }

std::string ReversedText(std::string_view text) {
  Budget::SpendOnText(text.size());
  return {text.rbegin(), text.rend()};
}

bool IsLineBreak(char32_t code) {
  return (code >= 0x0A && code <= 0x0D) || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
         code == 0x2028 || code == 0x2029;
}

Items SplitWords(std::string_view text, int64_t limit, Side side) {
  Budget::SpendOnText(text.size());
  const auto trim = [side](std::string_view rest, bool (*drop)(char32_t)) {
    return side == Side::kStart ? TrimStart(rest, drop) : TrimEnd(rest, drop);
  };
  Items words;
  for (text = trim(text, IsSpace); !text.empty(); --limit) {
    const size_t left =
        limit == 0 ? 0 : trim(text, [](char32_t code) { return !IsSpace(code); }).size();
    const size_t size = text.size() - left;
    words.push_back(Value::String(text.substr(side == Side::kStart ? 0 : left, size)));
    text = trim(text.substr(side == Side::kStart ? size : 0, left), IsSpace);
  }
  return words;
}

Items SplitAt(std::string_view text, std::string_view separator, int64_t limit) {
  if (separator.empty()) Fail({"the separator is empty"});
  Items parts;
  for (size_t at = 0; limit != 0 && (at = FindFirst(text, separator)) != kNowhere; --limit) {
    parts.push_back(Value::String(text.substr(0, at)));
    text.remove_prefix(at + separator.size());
  }
  parts.push_back(Value::String(text));
  return parts;
}

void AppendLower(char32_t code, std::string& text) {
  if (code == U'İ') {
    text += "i\u0307";
  } else {
    AppendUtf8(utf8proc_tolower(static_cast<int32_t>(code)), text);
  }
}

}  // namespace

bool IsSpace(char32_t code) { return IsWhiteSpace(code) || (code >= 0x1C && code <= 0x1F); }

size_t CountCharacters(std::string_view text) {
  Budget::SpendOnText(text.size() / 8);
  return std::ranges::count_if(text, StartsCharacter);
}

size_t CharacterOffset(std::string_view text, size_t index) {
  size_t offset = 0;
  for (; offset < text.size(); ++offset) {
    if (StartsCharacter(text[offset]) && index-- == 0) break;
  }
  Budget::SpendOnText(offset / 8);
  return offset;
}

Items SplitCharacters(std::string_view text) {
  Items characters;
  ForEachCharacter(
      text, [&](char32_t, std::string_view bytes) { characters.push_back(Value::String(bytes)); });
  return characters;
}

size_t FindFirst(std::string_view text, std::string_view part, size_t from) {
  if (part.empty()) return from;
  if (part.size() > text.size() - from) return kNowhere;
  // Unlike string_view::find, memmem is linear on repetitive text.
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const size_t at = found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
  Budget::SpendOnText((std::min(at, text.size()) - from + part.size()) / 4);
  return at;
}

size_t FindLast(std::string_view text, std::string_view part) {
  const size_t at = FindFirst(ReversedText(text), ReversedText(part));
  return at == kNowhere ? kNowhere : text.size() - at - part.size();
}

std::string_view Strip(std::string_view text, const Value& characters, Side side) {
  const auto drop = [&](char32_t code) {
    Budget::Spend(1);
    if (characters.is_absent()) return IsSpace(code);
    std::string bytes;
    AppendUtf8(code, bytes);
    return FindFirst(characters.string(), bytes) != kNowhere;
  };
  if (side != Side::kEnd) text = TrimStart(text, drop);
  return side == Side::kStart ? text : TrimEnd(text, drop);
}

Items Split(std::string_view text, const Value& separator, int64_t limit, Side side) {
  limit = std::max<int64_t>(limit, -1);
  Items parts;
  if (separator.is_absent()) {
    parts = SplitWords(text, limit, side);
  } else if (side == Side::kStart) {
    parts = SplitAt(text, separator.string(), limit);
  } else {
    parts = SplitAt(ReversedText(text), ReversedText(separator.string()), limit);
    for (Value& part : parts) part = Value::String(ReversedText(part.string()));
  }
  if (side == Side::kEnd) std::ranges::reverse(parts);
  return parts;
}

Items SplitLines(std::string_view text, bool keep_ends) {
  Budget::SpendOnText(text.size());
  Items lines;
  while (!text.empty()) {
    std::string_view rest = TrimStart(text, [](char32_t code) { return !IsLineBreak(code); });
    const size_t size = text.size() - rest.size();
    if (!rest.empty()) rest.remove_prefix(rest.starts_with("\r\n") ? 2 : FirstCharacter(rest).size);
    lines.push_back(Value::String(text.substr(0, keep_ends ? text.size() - rest.size() : size)));
    text = rest;
  }
  return lines;
}

std::string Replace(std::string_view text, std::string_view old_part, std::string_view new_part,
                    int64_t limit) {
  TextBuilder result;
  for (int64_t done = 0; done != limit; ++done) {
    // The empty string is found before each character, and at the end.
    const bool must_advance = old_part.empty() && done > 0;
    if (must_advance && text.empty()) break;
    const size_t at = must_advance ? FirstCharacter(text).size : FindFirst(text, old_part);
    if (at == kNowhere) break;
    result << text.substr(0, at) << new_part;
    text.remove_prefix(at + old_part.size());
  }
  return (result << text).Take();
}

std::string Lower(std::string_view text) {
  std::string result;
  ForEachCharacter(text, [&](char32_t code, std::string_view) { AppendLower(code, result); });
  return result;
}

std::string Upper(std::string_view text) {
  std::string result;
  ForEachCharacter(text, [&](char32_t code, std::string_view) {
    if (code == U'ß') {
      result += "SS";
    } else {
      AppendUtf8(utf8proc_toupper(static_cast<int32_t>(code)), result);
    }
  });
  return result;
}

std::string Capitalize(std::string_view text) {
  return CapitalizeWords(text, [](char32_t) { return true; });
}

std::string CapitalizeWords(std::string_view text, bool (*in_word)(char32_t)) {
  std::string result;
  bool within = false;
  ForEachCharacter(text, [&](char32_t code, std::string_view) {
    if (within) {
      AppendLower(code, result);
    } else {
      AppendUtf8(utf8proc_totitle(static_cast<int32_t>(code)), result);
    }
    within = in_word(code);
  });
  return result;
}

bool IsLetter(char32_t code) {
  return utf8proc_category_string(static_cast<int32_t>(code))[0] == 'L';
}

bool IsDigit(char32_t code) {
  return utf8proc_category(static_cast<int32_t>(code)) == UTF8PROC_CATEGORY_ND;
}

bool AllCharacters(std::string_view text, bool (*test)(char32_t)) {
  Budget::SpendOnText(text.size());
  return !text.empty() && TrimStart(text, test).empty();
}

bool IsLowerCase(std::string_view text) { return Lower(text) == text && Upper(text) != text; }

bool IsUpperCase(std::string_view text) { return Upper(text) == text && Lower(text) != text; }

std::string Pad(std::string_view text, int64_t width, std::string_view fill, Side side) {
  const auto size = static_cast<int64_t>(CountCharacters(text));
  const int64_t missing = std::max(width, size) - size;
  int64_t before = side == Side::kStart ? missing : 0;
  if (side == Side::kBoth) before = missing / 2 + (missing & width & 1);
  TextBuilder result;
  result.Repeat(fill, before);
  result << text;
  result.Repeat(fill, missing - before);
  return result.Take();
}

std::string EscapeHtml(std::string_view text) {
  static constexpr std::string_view kReserved = "&<>'\"";
  static constexpr std::string_view kEntities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  TextBuilder result;
  ForEachCharacter(text, [&](char32_t, std::string_view bytes) {
    const size_t index = kReserved.find(bytes);
    result << (index == kNowhere ? bytes : kEntities[index]);
  });
  return result.Take();
}

}  // namespace yoke::jinja
