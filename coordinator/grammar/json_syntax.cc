#include "coordinator/grammar/json_syntax.h"

#include <algorithm>
#include <string>

namespace yoke {
namespace {

using State = Grammar::State;
constexpr State kReturn = Grammar::kReturn;

constexpr int kMostIndent = 32;
constexpr int kMostDecimals = 17;

}  // namespace

JsonSyntax::JsonSyntax(Grammar& grammar) : grammar_(grammar) {
  Grammar& g = grammar_;
  digit_ = g.Byte('0', '9', kReturn);
  const State indent = g.Repeat(g.AnyOf({" ", "\t"}, kReturn), 0, kMostIndent, kReturn);
  space_ = g.Either({kReturn, g.Text(" ", kReturn), g.Text("\n", indent)});
  const State wide = WideCharacter();
  character_ = g.Either({g.Byte(' ', '"' - 1, kReturn), g.Byte('"' + 1, '\\' - 1, kReturn),
                         g.Byte('\\' + 1, 0x7F, kReturn), wide, Escape()});
  bare_character_ = g.Either({g.Byte('\t', '\n', kReturn), g.Byte(' ', '<' - 1, kReturn),
                              g.Byte('<' + 1, 0x7F, kReturn), wide});
}

// Well-formed UTF-8 of two to four bytes.
State JsonSyntax::WideCharacter() {
  Grammar& g = grammar_;
  const State one = g.Byte(0x80, 0xBF, kReturn);
  const State two = g.Byte(0x80, 0xBF, one);
  return g.Either({g.Byte(0xC2, 0xDF, one), g.Text("\xE0", g.Byte(0xA0, 0xBF, one)),
                   g.Byte(0xE1, 0xEC, two), g.Text("\xED", g.Byte(0x80, 0x9F, one)),
                   g.Byte(0xEE, 0xEF, two), g.Text("\xF0", g.Byte(0x90, 0xBF, two)),
                   g.Byte(0xF1, 0xF3, g.Byte(0x80, 0xBF, two)),
                   g.Text("\xF4", g.Byte(0x80, 0x8F, two))});
}

// Surrogates come only in pairs.
State JsonSyntax::Escape() {
  Grammar& g = grammar_;
  const auto hex = [&](int low, int high, State next) {
    const int letter = std::max(low, 10) - 10;
    return g.Either({g.Byte('0' + low, '0' + std::min(high, 9), next),
                     g.Byte('a' + letter, 'a' + high - 10, next),
                     g.Byte('A' + letter, 'A' + high - 10, next)});
  };
  const auto two = [&](State next) { return hex(0, 15, hex(0, 15, next)); };
  const State three = hex(0, 15, two(kReturn));
  const State second = g.Text("\\u", hex(13, 13, hex(12, 15, two(kReturn))));
  const State after_d = g.Either({hex(0, 7, two(kReturn)), hex(8, 11, two(second))});
  const State code = g.Either({hex(0, 12, three), hex(13, 13, after_d), hex(14, 15, three)});
  return g.Text("\\", g.Either({g.AnyOf({"\"", "\\", "/", "b", "f", "n", "r", "t"}, kReturn),
                                g.Text("u", code)}));
}

State JsonSyntax::String(int64_t least, std::optional<int64_t> most, State next) {
  return grammar_.Text("\"", grammar_.Repeat(character_, least, most, grammar_.Text("\"", next)));
}

State JsonSyntax::BareString(int64_t least, std::optional<int64_t> most, State next) {
  return grammar_.Repeat(bare_character_, least, most, next);
}

// `low` and `high` have one length.
State JsonSyntax::DigitsBetween(std::string_view low, std::string_view high, State next) {
  Grammar& g = grammar_;
  const std::string zeros(low.size(), '0');
  const std::string nines(low.size(), '9');
  if (low == zeros && high == nines)
    return g.Repeat(digit_, std::ssize(low), std::ssize(low), next);
  const auto branch = [&](int first, int last, std::string_view from, std::string_view to) {
    return g.Byte(first, last, DigitsBetween(from.substr(1), to.substr(1), next));
  };
  if (low[0] == high[0]) return branch(low[0], low[0], low, high);
  return g.Either({branch(low[0], low[0], low, nines),
                   branch(low[0] + 1, high[0] - 1, zeros, nines),
                   branch(high[0], high[0], zeros, high)});
}

State JsonSyntax::Naturals(int64_t low, int64_t high, State next) {
  std::vector<State> lengths;
  for (int64_t limit = 10; low <= high; limit *= 10) {
    if (low >= limit) continue;
    lengths.push_back(
        DigitsBetween(std::to_string(low), std::to_string(std::min(high, limit - 1)), next));
    low = limit;
  }
  return grammar_.Either(lengths);
}

State JsonSyntax::Magnitudes(NumberBound low, NumberBound high, bool is_whole, State next) {
  Grammar& g = grammar_;
  if (low.value < 0) low = {};
  const int64_t first = low.value + (low.excluded ? 1 : 0);
  const int64_t last = high.value - (high.excluded ? 1 : 0);
  const State wholes = Naturals(first, last, next);
  if (is_whole) return wholes;
  const State decimals = g.Repeat(digit_, 1, kMostDecimals, next);
  const State zeros = g.Repeat(g.Text("0", kReturn), 0, kMostDecimals / 2,
                               g.Byte('1', '9', g.Either({decimals, next})));
  return g.Either({wholes, Naturals(first, high.value - 1, g.Text(".", decimals)),
                   Naturals(low.value, std::min(first, high.value) - 1, g.Text(".", zeros)),
                   Naturals(std::max(first, high.value), last, g.Text(".0", next))});
}

State JsonSyntax::Number(NumberBound low, NumberBound high, bool is_whole, State next) {
  const NumberBound least =
      high.value < 0 ? NumberBound{-high.value, high.excluded} : NumberBound{0, true};
  const State negative = Magnitudes(least, {-low.value, low.excluded}, is_whole, next);
  return grammar_.Either({Magnitudes(low, high, is_whole, next), grammar_.Text("-", negative)});
}

State JsonSyntax::AnyNumber(State next) {
  Grammar& g = grammar_;
  const State exponent = g.AnyOf({"e", "E"}, g.AnyOf({"", "+", "-"}, g.Repeat(digit_, 1, 2, next)));
  return Number({-kLargest}, {kLargest}, /*is_whole=*/false, g.Either({exponent, next}));
}

}  // namespace yoke
