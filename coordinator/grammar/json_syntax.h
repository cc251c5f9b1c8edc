// The grammar of JSON's strings, numbers and white space.
#pragma once

#include <cstdint>
#include <optional>

#include "coordinator/grammar/grammar.h"

namespace yoke {

struct NumberBound {
  int64_t value = 0;
  bool excluded = false;
};

// White space and digits are limited, so that a model cannot lose itself in them.
class JsonSyntax {
 public:
  using State = Grammar::State;

  // The largest whole part of a number. Every JSON reader takes it exactly.
  static constexpr int64_t kLargest = (int64_t{1} << 53) - 1;

  explicit JsonSyntax(Grammar& grammar);

  State Space(State next) { return grammar_.Call(space_, next); }
  // As in `, ` and `: `.
  State Mark(std::string_view mark, State next) { return grammar_.Text(mark, Space(next)); }

  // Lengths count characters.
  State String(int64_t least, std::optional<int64_t> most, State next);
  // Without quotes or escapes, and without "<", which might begin a tag.
  State BareString(int64_t least, std::optional<int64_t> most, State next);

  State Number(NumberBound low, NumberBound high, bool is_whole, State next);
  State AnyNumber(State next);

 private:
  State WideCharacter();
  State Escape();
  State DigitsBetween(std::string_view low, std::string_view high, State next);
  State Naturals(int64_t low, int64_t high, State next);
  State Magnitudes(NumberBound low, NumberBound high, bool is_whole, State next);

  Grammar& grammar_;
  State digit_, space_, character_, bare_character_;  // Rules.
};

}  // namespace yoke
