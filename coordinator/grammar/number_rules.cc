#include "coordinator/grammar/number_rules.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace yoke {
namespace {

// An expression takes states that are quadratic in a bound's digits, so bounds beyond these
// magnitudes are left to the validator. No integer type is this large.
constexpr long double kLargestBound = 1e40L;
constexpr long double kSmallestBound = 1e-40L;
constexpr int kMaxExponent = 307;
constexpr int kMaxListedMultiples = 1000;
constexpr int kMaxModulus = 100;
constexpr char kZeroFraction[] = "(\\.0+)?";

// 0.digits times 10 to the `point`. `digits` neither starts nor ends with 0, so zero has none.
struct Decimal {
  std::string digits;
  int point = 0;
  bool is_exclusive = false;
};

// The shortest spelling that reads back as `magnitude`, which is what its author wrote.
Decimal ToDecimal(long double magnitude, bool is_exclusive) {
  if (magnitude == 0) return {.is_exclusive = is_exclusive};
  std::array<char, 64> buffer = {};
  const auto as_double = static_cast<double>(magnitude);
  const bool is_exact_integer = std::trunc(magnitude) == magnitude && magnitude < 0x1p64L;
  if (is_exact_integer) {
    std::to_chars(buffer.begin(), buffer.end(), magnitude, std::chars_format::scientific, 19);
  } else {
    std::to_chars(buffer.begin(), buffer.end(), as_double, std::chars_format::scientific);
  }
  const std::string text = buffer.data();
  std::string digits = text.substr(0, text.find('e'));
  std::erase(digits, '.');
  digits.erase(digits.find_last_not_of('0') + 1);
  return {digits, std::stoi(text.substr(text.find('e') + 1)) + 1, is_exclusive};
}

// Alternatives of a regular expression. With none, it matches nothing.
using Choices = std::vector<std::string>;

std::string Group(const Choices& choices) { return "(" + absl::StrJoin(choices, "|") + ")"; }

void AddAround(const std::string& before, const Choices& middle, const std::string& after,
               Choices& choices) {
  if (!middle.empty()) choices.push_back(before + Group(middle) + after);
}

// Spellings with a given number of digits before the point, between two bounds whose digits are
// aligned with theirs. A null bound does not bind.
class DigitStrings {
 public:
  DigitStrings(int whole_digits, bool has_fraction)
      : whole_digits_(whole_digits), has_fraction_(has_fraction) {}

  // What may follow `at` digits that equal those of each bound. `least` is the first one's lowest.
  Choices From(int at, const Decimal* low, const Decimal* high, int least = 0) const {
    if (low != nullptr && IsSpent(*low, at) && !low->is_exclusive) low = nullptr;
    if (high != nullptr && IsSpent(*high, at) && high->is_exclusive) return {};
    const bool may_end = at >= whole_digits_;
    if (may_end && !has_fraction_) return low == nullptr ? Choices{""} : Choices{};
    const std::string point = at == whole_digits_ ? "\\." : "";
    if (low == nullptr && high == nullptr && least == 0) return {Free(at)};
    if (may_end && high != nullptr && IsSpent(*high, at)) {
      return low == nullptr ? Choices{"(" + point + "0+)?"} : Choices{};
    }
    if (may_end && high == nullptr && low != nullptr && IsSpent(*low, at)) {
      return {point + "0*[1-9][0-9]*"};
    }
    const int first = low != nullptr ? DigitAt(*low, at) : least - 1;
    const int last = high != nullptr ? DigitAt(*high, at) : 10;
    Choices choices;
    if (first + 1 < last) {
      choices.push_back(absl::StrFormat("%s[%d-%d]%s", point, first + 1, last - 1, Free(at + 1)));
    }
    if (low != nullptr && first <= last) {
      AddAround(absl::StrCat(point, first), From(at + 1, low, first == last ? high : nullptr), "",
                choices);
    }
    if (high != nullptr && first < last) {
      AddAround(absl::StrCat(point, last), From(at + 1, nullptr, high), "", choices);
    }
    if (may_end && low == nullptr) choices.emplace_back();
    return choices;
  }

 private:
  static bool IsSpent(const Decimal& bound, int at) { return at >= std::ssize(bound.digits); }
  static int DigitAt(const Decimal& bound, int at) {
    return IsSpent(bound, at) ? 0 : bound.digits[at] - '0';
  }

  std::string Free(int at) const {
    if (at > whole_digits_) return "[0-9]*";
    return (at < whole_digits_ ? absl::StrCat("[0-9]{", whole_digits_ - at, "}") : "") +
           (has_fraction_ ? "(\\.[0-9]+)?" : "");
  }

  int whole_digits_;
  bool has_fraction_;
};

// Numbers without an exponent from `low` to `high`, which may be null.
Choices Plain(const Decimal& low, const Decimal* high, bool has_fraction) {
  const auto aligned = [](Decimal bound) {
    if (bound.point <= 0 && !bound.digits.empty()) bound.digits.insert(0, 1 - bound.point, '0');
    bound.point = std::max(bound.point, 1);
    return bound;
  };
  const Decimal from = aligned(low);
  const Decimal to = aligned(high != nullptr ? *high : low);
  const bool is_one_length = high != nullptr && from.point == to.point;
  if (to.point < from.point) return {};
  Choices choices =
      DigitStrings(from.point, has_fraction).From(0, &from, is_one_length ? &to : nullptr);
  if (is_one_length) return choices;
  if (high == nullptr || from.point + 1 < to.point) {
    const std::string more = high != nullptr ? absl::StrCat(",", to.point - 2, "}") : "}[0-9]*";
    choices.push_back(
        absl::StrCat("[1-9][0-9]{", from.point, more, has_fraction ? "(\\.[0-9]+)?" : ""));
  }
  if (high != nullptr) {
    AddAround("", DigitStrings(to.point, has_fraction).From(0, nullptr, &to, 1), "", choices);
  }
  return choices;
}

// "e" and an exponent from `low` to `high`.
std::string Exponent(int low, int high) {
  Choices choices;
  for (const int sign : {1, -1}) {
    const int least = std::max(sign > 0 ? low : -high, 0);
    const int most = sign > 0 ? high : -low;
    if (least > most) continue;
    const Decimal last = ToDecimal(most, false);
    AddAround(sign > 0 ? "\\+?0{0,2}" : "-0{0,2}", Plain(ToDecimal(least, false), &last, false), "",
              choices);
  }
  return "[eE]" + Group(choices);
}

// The same numbers with an exponent and one digit before the point, and within a double's range.
Choices Scientific(const Decimal& low, const Decimal* high) {
  if (high != nullptr && high->digits.empty()) return {};
  const Decimal* bottom = low.digits.empty() ? nullptr : &low;
  const int first = bottom != nullptr ? bottom->point - 1 : -kMaxExponent - 1;
  const int last = high != nullptr ? high->point - 1 : kMaxExponent + 1;
  const DigitStrings mantissas(1, true);
  Choices choices;
  if (first + 1 < last) choices.push_back("[1-9](\\.[0-9]+)?" + Exponent(first + 1, last - 1));
  if (bottom != nullptr && first <= last) {
    AddAround("", mantissas.From(0, bottom, first == last ? high : nullptr), Exponent(first, first),
              choices);
  }
  if (high != nullptr && first < last) {
    AddAround("", mantissas.From(0, nullptr, high, 1), Exponent(last, last), choices);
  }
  return choices;
}

// The spellings, less any sign, of the numbers in `range` that are not negative.
Choices Magnitudes(NumberRange range, bool is_integer) {
  range.Intersect({.low = NumberBound{0}});
  if (range.high && range.high->value < range.low->value) return {};
  const auto is_tiny = [](const NumberBound& b) { return b.value > 0 && b.value < kSmallestBound; };
  if (is_tiny(*range.low)) range.low = {0, true};
  if (range.low->value > kLargestBound) range.low = {kLargestBound};
  if (range.high && is_tiny(*range.high)) range.high = {kSmallestBound};
  const Decimal low = ToDecimal(range.low->value, range.low->is_exclusive);
  std::optional<Decimal> bound;
  if (range.high && range.high->value <= kLargestBound) {
    bound = ToDecimal(range.high->value, range.high->is_exclusive);
  }
  const Decimal* high = bound ? &*bound : nullptr;
  Choices choices = Plain(low, high, !is_integer);
  if (is_integer) return choices;
  // Where every magnitude is in range, so are 25e3 and 0.5e3.
  if (high == nullptr && low.digits.empty() && !low.is_exclusive) {
    return {Group(choices) + "(" + Exponent(-kMaxExponent, kMaxExponent) + ")?"};
  }
  AddAround("", Scientific(low, high), "", choices);
  return choices;
}

NumberRange Negated(const NumberRange& range) {
  const auto flip = [](std::optional<NumberBound> bound) {
    if (bound) bound->value = -bound->value;
    return bound;
  };
  return {flip(range.high), flip(range.low)};
}

Rule RangeRule(const NumberShape& shape, Grammar& grammar) {
  Choices choices = Magnitudes(shape.range, shape.is_integer);
  const NumberRange negatives = Negated(shape.range);
  // A minus sign would be a trap where only -0 can follow it.
  if (!negatives.high || negatives.high->value > 0) {
    AddAround("-", Magnitudes(negatives, shape.is_integer), "", choices);
  }
  if (choices.empty()) return grammar.Never();
  const std::string source = Group(choices) + (shape.is_integer ? kZeroFraction : "");
  return grammar.Matching({source, std::ssize(source) / 2});
}

// A finite automaton over the remainder of the digits so far.
Rule PositiveMultiples(int modulus, Grammar& grammar) {
  std::vector<Rule> remainders(modulus);
  for (Rule& rule : remainders) rule = grammar.Declare();
  const auto digits_after = [&](int remainder, int least) {
    std::vector<Sequence> next;
    for (int digit = least; digit <= 9; ++digit) {
      next.push_back({Text(std::to_string(digit)), remainders[(remainder * 10 + digit) % modulus]});
    }
    return next;
  };
  for (int remainder = 0; remainder < modulus; ++remainder) {
    std::vector<Sequence> next = digits_after(remainder, 0);
    if (remainder == 0) next.emplace_back();
    grammar.Define(remainders[remainder], std::move(next));
  }
  return grammar.Either(digits_after(0, 1));
}

// For a whole step, and a range that at most limits the sign.
std::optional<Rule> UnboundedMultiples(const NumberShape& shape, Grammar& grammar) {
  const double step = shape.multiple_of;
  if (std::trunc(step) != step || step > kMaxModulus) return std::nullopt;
  std::vector<Sequence> signs;
  for (const auto& [sign, range] : {std::pair("", shape.range), {"-", Negated(shape.range)}}) {
    if (range.high && range.high->value < step) continue;
    // Generators give every integer bounds of 2^31 or more, which the validator can check.
    if (!range.Contains(step) || !range.Contains(1e9L)) return std::nullopt;
    signs.push_back({Text(sign)});
  }
  std::vector<Sequence> choices = {
      {grammar.Either(signs), PositiveMultiples(static_cast<int>(step), grammar)}};
  if (shape.range.Contains(0)) choices.push_back({Text("0")});
  return grammar.Concat({grammar.Either(choices), grammar.Matching({kZeroFraction, 2})});
}

std::optional<Rule> ListedMultiples(const NumberShape& shape, Grammar& grammar) {
  const auto& [low, high] = shape.range;
  if (!low || !high || std::max(-low->value, high->value) > 1e9L) return std::nullopt;
  const Decimal step = ToDecimal(shape.multiple_of, false);
  const int decimals = std::max(static_cast<int>(step.digits.size()) - step.point, 0);
  const long double first = std::floor(low->value / shape.multiple_of);
  const long double count = std::ceil(high->value / shape.multiple_of) - first;
  if (decimals > 6 || count > kMaxListedMultiples) return std::nullopt;
  std::vector<std::string> wholes, fractions;
  for (int i = 0; i <= count; ++i) {
    std::string text = absl::StrFormat("%.*Lf", decimals, (first + i) * shape.multiple_of + 0);
    if (!shape.range.Contains(std::stod(text))) continue;
    if (decimals > 0) text.erase(text.find_last_not_of('0') + 1);
    if (text.ends_with('.')) text.pop_back();
    (text.find('.') == std::string::npos ? wholes : fractions).push_back(std::move(text));
  }
  if (shape.is_integer) fractions.clear();
  return grammar.Either({{grammar.Literals(wholes), grammar.Matching({kZeroFraction, 2})},
                         {grammar.Literals(fractions), grammar.Matching({"0*", 1})}});
}

}  // namespace

Rule NumberRule(const NumberShape& shape, Grammar& grammar) {
  if (shape.multiple_of > 0 && !(shape.is_integer && shape.multiple_of == 1)) {
    if (const std::optional<Rule> rule = ListedMultiples(shape, grammar)) return *rule;
    if (const std::optional<Rule> rule = UnboundedMultiples(shape, grammar)) return *rule;
  }
  return RangeRule(shape, grammar);
}

}  // namespace yoke
