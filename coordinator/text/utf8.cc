#include "coordinator/text/utf8.h"

#include <algorithm>

#include "absl/strings/ascii.h"

namespace yoke {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

bool IsContinuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

}  // namespace

Utf8Character FirstCharacter(std::string_view text) {
  using State = Utf8Character::State;
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {State::kValid, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {State::kInvalid, 1, kReplacement};

  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates and codes beyond U+10FFFF.
  uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {State::kIncomplete, i, kReplacement};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) return {State::kInvalid, i, kReplacement};
    code = (code << 6) | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {State::kValid, size, code};
}

Utf8Character LastCharacter(std::string_view text) {
  size_t size = 1;
  while (size < std::min<size_t>(4, text.size()) && IsContinuation(text[text.size() - size]))
    ++size;
  const Utf8Character last = FirstCharacter(text.substr(text.size() - size));
  if (last.size == size) return last;
  return {Utf8Character::State::kInvalid, 1, kReplacement};
}

size_t AsciiPrefix(std::string_view text) {
  return std::ranges::find_if_not(text, absl::ascii_isascii) - text.begin();
}

size_t ValidUtf8Prefix(std::string_view text) {
  size_t size = 0;
  while ((size += AsciiPrefix(text.substr(size))) < text.size()) {
    const Utf8Character next = FirstCharacter(text.substr(size));
    if (next.state != Utf8Character::State::kValid) break;
    size += next.size;
  }
  return size;
}

std::string ToValidUtf8(std::string_view text) {
  std::string valid;
  while (true) {
    const size_t size = ValidUtf8Prefix(text);
    valid += text.substr(0, size);
    text.remove_prefix(size);
    if (text.empty()) return valid;
    AppendUtf8(kReplacement, valid);
    text.remove_prefix(FirstCharacter(text).size);
  }
}

void AppendUtf8(char32_t code, std::string& text) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int continuations = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> continuations) | (code >> (6 * continuations)));
  for (int i = continuations - 1; i >= 0; --i) {
    text += static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU));
  }
}

bool IsWhiteSpace(char32_t code) {
  return (code >= 0x09 && code <= 0x0D) || code == 0x20 || code == 0x85 || code == 0xA0 ||
         code == 0x1680 || (code >= 0x2000 && code <= 0x200A) || code == 0x2028 || code == 0x2029 ||
         code == 0x202F || code == 0x205F || code == 0x3000;
}

}  // namespace yoke
