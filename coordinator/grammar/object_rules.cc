#include "coordinator/grammar/object_rules.h"

#include <algorithm>

namespace yoke {
namespace {

// The members that have been written: the first `count`, and those after them whose bits are set.
struct Written {
  auto operator<=>(const Written&) const = default;

  Written With(int member) const {
    Written next = {count, bits | 1U << (member - count)};
    for (; (next.bits & 1) != 0; next.bits >>= 1) ++next.count;
    return next;
  }

  int count = 0;
  uint32_t bits = 0;
};

// How many members, from the first that is missing on, may come next.
int LookaheadOf(int64_t members, int64_t max_rules) {
  int width = 1;
  while (width < members && (members - width + 1) << width <= max_rules) ++width;
  return width;
}

Rule AnyOf(const std::vector<Rule>& rules, Grammar& grammar) {
  std::vector<Sequence> choices;
  choices.reserve(rules.size());
  for (const Rule rule : rules) choices.push_back({rule});
  return grammar.Either(std::move(choices));
}

bool IsAscii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

}  // namespace

Rule ObjectRule(const ObjectMembers& members, const Punctuation& marks, int64_t max_rules,
                Grammar& grammar) {
  std::vector<Rule> tracked = members.required;
  std::vector<Rule> repeatable;
  // A repeated optional member is a blemish and a missing required one a fault, so the optional
  // ones get a smaller share.
  const int64_t listed = std::ssize(members.required) + std::ssize(members.optional);
  std::vector<Rule>& optional = LookaheadOf(listed, max_rules / 8) >= listed ? tracked : repeatable;
  optional.insert(optional.end(), members.optional.begin(), members.optional.end());
  const Rule listed_only = AnyOf(repeatable, grammar);
  repeatable.insert(repeatable.end(), members.unlisted.begin(), members.unlisted.end());
  const Rule when_complete = AnyOf(repeatable, grammar);
  const Rule until_complete = members.unlisted_come_last ? listed_only : when_complete;
  const int width = LookaheadOf(std::ssize(tracked), max_rules);

  std::map<Written, Rule> rules;
  std::vector<Written> undefined;
  const auto rule_after = [&](Written written) {
    const auto [known, is_new] = rules.try_emplace(written);
    if (is_new) {
      known->second = grammar.Declare();
      undefined.push_back(written);
    }
    return known->second;
  };
  const auto choices_after = [&](Written written, Rule separator) {
    const bool is_complete = written.count >= std::ssize(members.required);
    std::vector<Sequence> choices = {
        {separator, is_complete ? when_complete : until_complete, rule_after(written)}};
    if (is_complete) choices.push_back({marks.close});
    for (int i = written.count; i < std::min<int64_t>(written.count + width, std::ssize(tracked));
         ++i) {
      if ((written.bits >> (i - written.count) & 1) != 0) continue;
      choices.push_back({separator, tracked[i], rule_after(written.With(i))});
    }
    return choices;
  };
  const Rule first = grammar.Either(choices_after({}, grammar.Empty()));
  while (!undefined.empty()) {
    const Written written = undefined.back();
    undefined.pop_back();
    grammar.Define(rules.at(written), choices_after(written, marks.separator));
  }
  return grammar.Concat({marks.open, first});
}

Rule MapRule(const std::vector<Rule>& members, CountRange count, const Punctuation& marks,
             Grammar& grammar) {
  const Rule member = AnyOf(members, grammar);
  const Rule more = grammar.Repeat(grammar.Concat({marks.separator, member}),
                                   {std::max<int64_t>(count.min - 1, 0), count.max - 1});
  return grammar.Either({{marks.open, count.min == 0 ? marks.close : grammar.Never()},
                         {marks.open, member, more, marks.close}});
}

NameRules::NameRules(Grammar& grammar, const CharacterSet& characters, Rule escape,
                     std::string_view closing)
    : grammar_(grammar),
      characters_(characters),
      escape_(escape),
      rest_(grammar.Declare()),
      closing_(grammar.Literal(closing)) {
  grammar.Define(rest_, {{Text(closing)}, {OneOf(characters), rest_}, {escape, rest_}});
}

// A rule for all other characters would take a pass over the vocabulary for each `bytes`. Split by
// kind, most of that work is shared.
Rule NameRules::StartingWithout(const std::string& bytes) {
  const auto [known, is_new] = starting_without_.try_emplace(bytes);
  if (!is_new) return known->second;
  CharacterSet rest = characters_;
  for (const char byte : bytes) {
    const auto code = static_cast<char32_t>(byte);
    rest = rest.Minus(IsAscii(byte) ? CharacterSet{{code, code}} : CharacterSet{{0x80, 0x10FFFF}});
  }
  std::vector<Sequence> choices;
  for (const CharacterSet& kind :
       {CharacterSet{{'a', 'z'}}, CharacterSet{{'!', '~'}}, CharacterSet::All()}) {
    const CharacterSet first = rest.Within(kind);
    if (!first.ranges().empty()) choices.push_back({grammar_.Concat({OneOf(first), rest_})});
    rest = rest.Minus(kind);
  }
  if (std::ranges::all_of(bytes, [](char byte) { return IsAscii(byte) && byte != '\\'; })) {
    choices.push_back({escape_, rest_});
  }
  return known->second = grammar_.Either(std::move(choices));
}

// The complement of the names' trie, which is built from its leaves up.
Rule NameRules::Except(std::vector<std::string> names) {
  if (names.empty()) return rest_;
  struct Node {
    std::string next_bytes;
    std::vector<Sequence> choices;
    bool is_name = false;
  };
  const auto finish = [&](Node node) {
    node.choices.push_back({StartingWithout(node.next_bytes)});
    if (!node.is_name) node.choices.push_back({closing_});
    return grammar_.Either(std::move(node.choices));
  };
  std::ranges::sort(names);
  std::vector<Node> path(1);
  std::string prefix;  // That leads to the last node of `path`.
  const auto retreat_to = [&](size_t depth) {
    for (; prefix.size() > depth; prefix.pop_back()) {
      const Rule child = finish(std::move(path.back()));
      path.pop_back();
      path.back().choices.push_back({grammar_.Literal(prefix.substr(prefix.size() - 1)), child});
    }
  };
  for (const std::string& name : names) {
    retreat_to(std::ranges::mismatch(prefix, name).in1 - prefix.begin());
    for (const char byte : std::string_view(name).substr(prefix.size())) {
      path.back().next_bytes += byte;
      if (!IsAscii(byte) || !characters_.Contains(byte)) break;
      prefix += byte;
      path.emplace_back();
    }
    path.back().is_name = path.back().is_name || prefix == name;
  }
  retreat_to(0);
  return finish(std::move(path[0]));
}

}  // namespace yoke
