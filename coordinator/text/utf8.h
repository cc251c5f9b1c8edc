// UTF-8 that may be damaged.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace yoke {

struct Utf8Character {
  enum class State : uint8_t { kValid, kInvalid, kIncomplete };

  State state;
  size_t size;    // At least 1. Unless valid, the bytes that one U+FFFD stands for.
  char32_t code;  // U+FFFD unless valid.
};

// `text` must not be empty.
Utf8Character FirstCharacter(std::string_view text);
Utf8Character LastCharacter(std::string_view text);

// The lengths of the longest prefixes that are ASCII, and valid.
size_t AsciiPrefix(std::string_view text);
size_t ValidUtf8Prefix(std::string_view text);

// `text` with U+FFFD for each damaged character, as Python's errors="replace" gives.
std::string ToValidUtf8(std::string_view text);

void AppendUtf8(char32_t code, std::string& text);

// Unicode's White_Space property.
bool IsWhiteSpace(char32_t code);

// `text` without the characters at that end for which `drop(code)` holds.
template <typename Predicate>
std::string_view TrimStart(std::string_view text, const Predicate& drop) {
  while (!text.empty()) {
    const Utf8Character first = FirstCharacter(text);
    if (!drop(first.code)) break;
    text.remove_prefix(first.size);
  }
  return text;
}

template <typename Predicate>
std::string_view TrimEnd(std::string_view text, const Predicate& drop) {
  while (!text.empty()) {
    const Utf8Character last = LastCharacter(text);
    if (!drop(last.code)) break;
    text.remove_suffix(last.size);
  }
  return text;
}

}  // namespace yoke
