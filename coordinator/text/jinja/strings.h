// Python's string algorithms, on UTF-8. Each takes linear time and pays for it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

// Python's notion, which is a little wider than Unicode's.
bool IsSpace(char32_t code);

size_t CountCharacters(std::string_view text);
// The byte offset of character `index`, or the size if there are fewer.
size_t CharacterOffset(std::string_view text, size_t index);
Items SplitCharacters(std::string_view text);

// Byte offsets, or npos.
size_t FindFirst(std::string_view text, std::string_view part, size_t from = 0);
size_t FindLast(std::string_view text, std::string_view part);

enum class Side : uint8_t { kStart, kEnd, kBoth };

// Strips white space if `characters` is absent.
std::string_view Strip(std::string_view text, const Value& characters, Side side);
// Cuts at most `limit` times unless that is negative, working from `side`. An absent `separator`
// stands for runs of white space.
Items Split(std::string_view text, const Value& separator, int64_t limit, Side side);
Items SplitLines(std::string_view text, bool keep_ends);
std::string Replace(std::string_view text, std::string_view old_part, std::string_view new_part,
                    int64_t limit);

std::string Lower(std::string_view text);
std::string Upper(std::string_view text);
std::string Capitalize(std::string_view text);
// Capitalizes each run of characters that `in_word` accepts.
std::string CapitalizeWords(std::string_view text, bool (*in_word)(char32_t));

bool IsLetter(char32_t code);
bool IsDigit(char32_t code);
bool AllCharacters(std::string_view text, bool (*test)(char32_t));  // False if there are none.
bool IsLowerCase(std::string_view text);
bool IsUpperCase(std::string_view text);

// Widens `text` to `width` characters by adding `fill` on `side`.
std::string Pad(std::string_view text, int64_t width, std::string_view fill, Side side);
std::string EscapeHtml(std::string_view text);

}  // namespace yoke::jinja
