#include "coordinator/grammar/pattern_regex.h"

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr GrammarCost kMaxCost = 16'000;
// XGrammar unrolls counts up to this.
constexpr int64_t kMaxCount = 128;
constexpr int kMaxNesting = 32;
constexpr size_t kMaxPatternBytes = 4096;

constexpr CharacterSet::Range kEncodedLengths[] = {
    {0, 0x7F}, {0x80, 0x7FF}, {0x800, 0xFFFF}, {0x10000, 0x10FFFF}};

// `\u` and the code of a character that is not ASCII.
constexpr char kWideEscapeRegex[] =
    R"(\\u(00[89a-fA-F][0-9a-fA-F]|(0[1-9a-fA-F]|[1-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7]))"
    R"([0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))";

// What \w or \s matches beyond ASCII in Python. For \w it is all but the large blocks of symbols.
CharacterSet WideMembers(char32_t name) {
  if (name == 's') {
    return CharacterSet::Of(U"\x85\u00A0\u1680\u2028\u2029\u202F\u205F\u3000")
        .Plus({{0x2000, 0x200A}});
  }
  if (name != 'w') return {};
  return {{0xAA, 0x1FFF},   {0x2070, 0x218F},  {0x2C00, 0x2DFF},  {0x3005, 0x3007},
          {0x3021, 0xD7FF}, {0xF900, 0x1EFFF}, {0x20000, 0x323AF}};
}

std::string Spelt(char32_t code) { return absl::StrFormat("\\u{%X}", uint32_t{code}); }

GrammarCost Capped(GrammarCost cost) { return std::min(cost, kMaxCost + 1); }

struct Piece {
  Regex regex;
  bool starts_anchored = false, ends_anchored = false;
};

// A recursive-descent parser that writes the new expression as it goes.
class Translator {
 public:
  Translator(std::string_view pattern, bool is_json, bool keeps_counts)
      : rest_(pattern), is_json_(is_json), keeps_counts_(keeps_counts) {}

  std::optional<Regex> Run(CountRange length) {
    if (std::optional<Regex> run = Translator(*this).ReadAnchoredRun(length)) return run;
    const Piece whole = ReadAlternatives();
    if (has_failed_ || !rest_.empty()) return std::nullopt;
    return whole.regex;
  }

 private:
  bool Take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t TakeCharacter() {
    has_failed_ = has_failed_ || rest_.empty();
    if (rest_.empty()) return 0;
    const Utf8Character first = FirstCharacter(rest_);
    rest_.remove_prefix(first.size);
    return first.code;
  }

  std::optional<int64_t> TakeNumber(int base, size_t max_digits) {
    uint32_t number = 0;
    const std::string_view digits = rest_.substr(0, max_digits);
    const char* end = std::from_chars(digits.begin(), digits.end(), number, base).ptr;
    rest_.remove_prefix(end - digits.begin());
    return end != digits.begin() ? std::optional<int64_t>(number) : std::nullopt;
  }

  void SkipPast(char end) {
    has_failed_ = has_failed_ || rest_.find(end) == std::string_view::npos;
    rest_.remove_prefix(rest_.find(end) + 1);
  }

  // A whole pattern such as ^[a-z]+$, whose count is the string's length.
  std::optional<Regex> ReadAnchoredRun(CountRange length) {
    if (!Take("^") || rest_.starts_with('(')) return std::nullopt;
    const Regex character = Encode(ReadCharacters());
    length.Intersect(ReadQuantifier());
    if (has_failed_ || rest_ != "$" || length.min > length.max) return std::nullopt;
    return Repeated(character, length);
  }

  Piece ReadAlternatives() {
    Piece all = {.starts_anchored = true, .ends_anchored = true};
    std::vector<std::string> sources;
    do {
      Piece piece = ReadSequence();
      if (nesting_ == 0) piece.regex = Unanchored(piece);
      sources.push_back(std::move(piece.regex.source));
      all.regex.cost += piece.regex.cost;
      all.starts_anchored = all.starts_anchored && piece.starts_anchored;
      all.ends_anchored = all.ends_anchored && piece.ends_anchored;
    } while (Take("|"));
    all.regex.source = "(" + absl::StrJoin(sources, "|") + ")";
    return all;
  }

  Regex Unanchored(const Piece& piece) {
    const Regex any = Repeated(Encode(CharacterSet::All()), {});
    const Regex before = piece.starts_anchored ? Regex() : any;
    const Regex after = piece.ends_anchored ? Regex() : any;
    // Tokens run on from each position into the free text after it.
    const GrammarCost factor = piece.ends_anchored ? 1 : 4;
    return {before.source + piece.regex.source + after.source,
            before.cost + piece.regex.cost * factor + after.cost};
  }

  Piece ReadSequence() {
    Piece all;
    while (!has_failed_ && !rest_.empty() && rest_[0] != '|' && rest_[0] != ')') {
      const Piece atom = ReadAtom();
      const CountRange count = ReadQuantifier();
      const bool is_certain = count.min > 0;
      if (all.regex.source.empty() && atom.starts_anchored && is_certain)
        all.starts_anchored = true;
      all.ends_anchored =
          (atom.ends_anchored && is_certain) || (all.ends_anchored && atom.regex.source.empty());
      const Regex repeated = Repeated(atom.regex, count);
      all.regex.source += repeated.source;
      all.regex.cost += repeated.cost;
    }
    return all;
  }

  Piece ReadAtom() {
    if (Take("^") || Take("\\A")) return {.starts_anchored = true};
    if (Take("$") || Take("\\z") || Take("\\Z")) return {.ends_anchored = true};
    if (Take("\\b") || Take("\\B")) return {};
    if (!Take("(")) return {Encode(ReadCharacters())};
    const bool is_lookaround = Take("?=") || Take("?!") || Take("?<=") || Take("?<!");
    if (!is_lookaround && (Take("?<") || Take("?P<"))) SkipPast('>');
    const bool has_flags = !Take("?:") && (rest_.starts_with('?') || rest_.starts_with('*'));
    has_failed_ = has_failed_ || has_flags || ++nesting_ > kMaxNesting;
    const Piece group = ReadAlternatives();
    --nesting_;
    has_failed_ = !Take(")") || has_failed_;
    return is_lookaround ? Piece() : group;
  }

  CountRange ReadQuantifier() {
    const std::string_view start = rest_;
    CountRange count = {1, 1};
    if (Take("*")) {
      count = {};
    } else if (Take("+")) {
      count = {.min = 1};
    } else if (Take("?")) {
      count = {0, 1};
    } else if (Take("{")) {
      const std::optional<int64_t> min = TakeNumber(10, 9);
      const std::optional<int64_t> max = Take(",") ? TakeNumber(10, 9) : min;
      if (min && Take("}")) {
        count = {*min, max.value_or(CountRange::kUnbounded)};
      } else {
        rest_ = start;  // The brace is a literal.
      }
    }
    if (rest_.size() < start.size() && !Take("?")) Take("+");  // Lazy, or possessive.
    return count;
  }

  Regex Repeated(const Regex& item, CountRange count) const {
    if (item.source.empty() || count.max == 0) return {};
    if (item.cost > kMaxCost) return {".", item.cost};  // It will be rejected.
    if (count == CountRange{1, 1}) return item;
    const int64_t limit = keeps_counts_ ? kMaxCount : 1;
    const int64_t min = count.min > limit ? 1 : count.min;
    const std::string group = "(" + item.source + ")";
    if (count.max <= limit) {
      return {absl::StrFormat("%s{%d,%d}", group, min, count.max), Capped(item.cost * count.max)};
    }
    const std::string leading = min > 1 ? absl::StrFormat("%s{%d}", group, min - 1) : "";
    return {leading + group + (min > 0 ? "+" : "*"), Capped(item.cost * std::max<int64_t>(min, 1))};
  }

  // What matches one character.
  CharacterSet ReadCharacters() {
    is_inexact_ = is_in_negated_class_ = false;
    if (Take(".")) return CharacterSet::All().Minus(CharacterSet::Of(U"\n"));
    if (!Take("[")) return ReadMember();
    is_in_negated_class_ = Take("^");
    CharacterSet set;
    while (!has_failed_ && !Take("]")) {
      has_failed_ = rest_.starts_with("[:");
      const CharacterSet first = ReadMember();
      set = set.Plus(first);
      if (!IsSingle(first) || rest_.starts_with("-]") || !Take("-")) continue;
      const CharacterSet last = ReadMember();
      set = IsSingle(last) ? set.Plus({{first.ranges()[0].first, last.ranges()[0].first}})
                           : set.Plus(last).Plus(CharacterSet::Of(U"-"));
    }
    if (!is_in_negated_class_) return set;
    return is_inexact_ ? CharacterSet::All() : CharacterSet::All().Minus(set);
  }

  static bool IsSingle(const CharacterSet& set) {
    return set.ranges().size() == 1 && set.ranges()[0].first == set.ranges()[0].last;
  }

  CharacterSet ReadMember() {
    const auto single = [](char32_t code) { return CharacterSet{{code, code}}; };
    if (!Take("\\")) return single(TakeCharacter());
    const char32_t name = TakeCharacter();
    if (name > 0x7F || !absl::ascii_isalnum(name)) return single(name);
    if (const size_t i = std::u32string_view(U"nrtfb0").find(name); i != std::string_view::npos) {
      return single(U"\n\r\t\f\b\0"[i]);
    }
    if (name == 'x' || name == 'u') {
      const bool is_braced = Take("{");
      const std::optional<int64_t> code = TakeNumber(16, is_braced ? 6 : name == 'x' ? 2 : 4);
      has_failed_ = has_failed_ || !code || (is_braced && !Take("}"));
      return single(static_cast<char32_t>(code.value_or(0)));
    }
    if (name == 'p' || name == 'P') return ReadUnicodeProperty(name == 'P');
    const char lower = absl::ascii_tolower(name);
    has_failed_ = has_failed_ || (lower != 'd' && lower != 'w' && lower != 's');
    CharacterSet set = {{'0', '9'}};
    if (lower == 'w') set = set.Plus({{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
    if (lower == 's') set = {{'\t', '\r'}, {' ', ' '}};
    // Of the two readings, the one that lets the string hold more.
    const bool is_complement = absl::ascii_isupper(name);
    if (is_complement == is_in_negated_class_) set = set.Plus(WideMembers(lower));
    return is_complement ? CharacterSet::All().Minus(set) : set;
  }

  // Exact for ASCII, and takes every other character.
  CharacterSet ReadUnicodeProperty(bool is_negated) {
    const std::string_view start = rest_;
    if (TakeCharacter() == '{') SkipPast('}');
    const absl::StatusOr<Pattern> property = Pattern::Compile(
        (is_negated ? "\\P" : "\\p") + std::string(start.substr(0, start.size() - rest_.size())));
    has_failed_ = has_failed_ || !property.ok();
    is_inexact_ = true;
    CharacterSet set = CharacterSet::All().Minus({{0, 0x7F}});
    for (char32_t code = 0; code <= 0x7F && property.ok(); ++code) {
      if (property->Finds(std::string(1, static_cast<char>(code)))) set = set.Plus({{code, code}});
    }
    return set;
  }

  // The ways in which a string spells a character of `set`.
  Regex Encode(const CharacterSet& set) {
    const CharacterSet writable = is_json_ ? UnescapedJsonCharacters() : CharacterSet::All();
    const CharacterSet raw = set.Within(writable);
    std::vector<std::string> ways;
    // XGrammar would allow overlong UTF-8 in a range that spans two encoded lengths.
    for (const CharacterSet::Range length : kEncodedLengths) {
      const CharacterSet part = raw.Within({length});
      std::string ranges;
      for (const auto [first, last] : part.ranges()) ranges += Spelt(first) + "-" + Spelt(last);
      if (!ranges.empty()) ways.push_back("[" + ranges + "]");
    }
    GrammarCost cost = CostOfPosition(raw);
    if (is_json_) {
      std::string letters;
      for (size_t i = 0; const char32_t code : std::u32string_view(U"\"\\/\b\f\n\r\t")) {
        const char letter = "\"\\/bfnrt"[i++];
        if (set.Contains(code)) letters += Spelt(letter);
      }
      if (!letters.empty()) ways.push_back("\\\\[" + letters + "]");
      if (!raw.Minus({{0, 0x7F}}).ranges().empty()) {
        ways.emplace_back(kWideEscapeRegex);
        cost += 30;
      }
    }
    has_failed_ = has_failed_ || ways.empty();
    return {ways.size() == 1 ? ways[0] : "(" + absl::StrJoin(ways, "|") + ")", cost};
  }

  std::string_view rest_;
  const bool is_json_;
  const bool keeps_counts_;
  int nesting_ = 0;
  bool is_inexact_ = false;  // Whether the class being read holds more than it should.
  bool is_in_negated_class_ = false;
  bool has_failed_ = false;
};

}  // namespace

CharacterSet UnescapedJsonCharacters() {
  return CharacterSet::All().Minus({{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
}

std::optional<Regex> PatternRegex(std::string_view pattern, CountRange length, bool is_json,
                                  std::string_view closing) {
  if (pattern.size() > kMaxPatternBytes) return std::nullopt;
  for (const bool keeps_counts : {true, false}) {
    std::optional<Regex> regex = Translator(pattern, is_json, keeps_counts).Run(length);
    if (!regex || regex->cost > kMaxCost) continue;
    regex->cost += std::ssize(closing);
    while (!closing.empty()) {
      const Utf8Character first = FirstCharacter(closing);
      regex->source += Spelt(first.code);
      closing.remove_prefix(first.size);
    }
    return regex;
  }
  return std::nullopt;
}

}  // namespace yoke
