#include "coordinator/grammar/string_rules.h"

#include <algorithm>

#include "coordinator/grammar/pattern_regex.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

// Nearly all tokens have at most this many characters. While more than that may still be written,
// one mask serves every position of a string; each of the last positions has its own.
constexpr int64_t kTokenCharacters = 16;

// A bare string whose characters are counted cannot hold what starts like its closing tag. So a
// length that could be a file's is left to the validator.
constexpr int64_t kMaxCountedBareLength = 256;

CharacterSet PlainCharacters(const ArgumentTags* tags) {
  if (tags == nullptr) return UnescapedJsonCharacters();
  const char32_t first = FirstCharacter(tags->end).code;
  return CharacterSet::All().Minus({{first, first}});
}

// The first character of `tag`, and what follows until that departs from the tag's start.
Rule FalseStart(std::string_view tag, Grammar& grammar) {
  constexpr int kComparedCharacters = 3;
  const Utf8Character first = FirstCharacter(tag);
  const Rule start = grammar.Repeat(grammar.Literal(tag.substr(0, first.size)), {.min = 1});
  std::vector<Sequence> departures;
  for (size_t size = first.size; size < tag.size() && departures.size() < kComparedCharacters;) {
    const Utf8Character next = FirstCharacter(tag.substr(size));
    departures.push_back(
        {Text(tag.substr(first.size, size - first.size)),
         OneOf(CharacterSet::All().Minus({{first.code, first.code}, {next.code, next.code}}))});
    size += next.size;
  }
  return grammar.Concat({start, grammar.Either(departures)});
}

}  // namespace

Rule JsonEscape(Grammar& grammar) { return grammar.Matching({kJsonEscapeRegex, 30}); }

StringRules::StringRules(Grammar& grammar, const ArgumentTags* tags)
    : grammar_(grammar),
      tags_(tags),
      closing_(tags != nullptr ? std::string(tags->padding).append(tags->end) : "\""),
      plain_(PlainCharacters(tags)),
      special_(tags != nullptr ? FalseStart(tags->end, grammar) : JsonEscape(grammar)) {}

// Nothing is escaped, so a closing tag ends the value for certain only where it stands as the
// template writes it, another tag follows, and the value has not opened one itself.
Rule StringRules::BareText() {
  Grammar& g = grammar_;
  if (tags_->before_name.empty()) return g.TextWithout({closing_});  // It is a quote token.
  const Rule text = g.TextWithout({closing_ + "<", closing_ + "\n<"});
  const std::string_view opening = tags_->before_name.substr(0, tags_->before_name.size() - 1);
  const Rule nested =
      g.Concat({Text(opening), g.TextWithout({std::string(tags_->end)}), Text(tags_->end), text});
  return g.Concat({text, g.Repeat(nested, {})});
}

Rule StringRules::Any() {
  if (any_) return *any_;
  if (tags_ != nullptr) {
    any_ = grammar_.Concat({BareText(), Text(tags_->end)});
  } else {
    any_ = grammar_.Declare();
    grammar_.Define(*any_, {{Text(closing_)}, {OneOf(plain_), *any_}, {special_, *any_}});
  }
  return *any_;
}

// One character, where at least kTokenCharacters more may follow.
Rule StringRules::Step() {
  if (step_) return *step_;
  const Rule character = grammar_.Concat({OneOf(plain_)});
  const Rule other = grammar_.Concat(
      {OneOf(tags_ != nullptr ? CharacterSet::All().Minus(plain_) : CharacterSet::Of(U"\"\\"))});
  Rule lookahead = grammar_.Empty();
  for (int i = 0; i < kTokenCharacters; ++i) {
    lookahead = grammar_.Either({{other}, {character, lookahead}});
  }
  return *(step_ = grammar_.WithLookahead({{OneOf(plain_)}, {special_}}, lookahead));
}

// A rule for each position.
Rule StringRules::Counted(CountRange length) {
  const auto [known, is_new] = counted_.try_emplace(length);
  if (!is_new) return known->second;
  const auto after = [&](int64_t characters) {
    return Counted({std::max<int64_t>(length.min - characters, 0), length.max - characters});
  };
  const int special_characters = tags_ != nullptr ? 2 : 1;
  std::vector<Sequence> choices;
  if (length.min == 0) choices.push_back({grammar_.Literal(closing_)});
  if (length.max > 0) choices.push_back({OneOf(plain_), after(1)});
  if (length.max >= special_characters) choices.push_back({special_, after(special_characters)});
  return known->second = grammar_.Either(choices);
}

Rule StringRules::WithLength(CountRange length) {
  Grammar& g = grammar_;
  if (length.min > length.max) return g.Never();
  if (tags_ != nullptr && length.max > kMaxCountedBareLength) length.max = CountRange::kUnbounded;
  if (length == CountRange()) return Any();
  if (length.max <= kTokenCharacters) return Counted(length);
  if (length.max == CountRange::kUnbounded) {
    const Rule rest = tags_ == nullptr ? Any() : g.Concat({BareText(), Text(closing_)});
    return g.Concat({g.Repeat(Step(), {length.min, length.min}), rest});
  }
  const int64_t steps = length.max - kTokenCharacters;
  const Rule last = Counted({std::max<int64_t>(length.min - steps, 0), kTokenCharacters});
  return g.Either({{g.Repeat(Step(), {length.min, steps - 1}), g.Literal(closing_)},
                   {g.Repeat(Step(), {steps, steps}), last}});
}

std::optional<Rule> StringRules::Matching(const Pattern& pattern, CountRange length) {
  const auto [known, is_new] = matching_.try_emplace({&pattern, length});
  if (!is_new) return known->second;
  const std::optional<Regex> regex =
      PatternRegex(pattern.source(), length, tags_ == nullptr, closing_);
  if (regex) known->second = grammar_.Matching(*regex);
  return known->second;
}

}  // namespace yoke
