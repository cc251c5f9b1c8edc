#include "coordinator/grammar/object_rules.h"

#include <algorithm>

#include "coordinator/chat/json_mender.h"

namespace yoke {
namespace {

struct Written {
  auto operator<=>(const Written&) const = default;

  uint32_t tracked = 0;  // A bit for each.
  int required = 0;
  int early_unlisted = 0;
};

bool CanTrack(size_t count, const ObjectMembers& members, int64_t max_rules) {
  const int64_t layers = 1 + (members.early ? members.early->max_count : 0);
  return count <= 1 || (count < 32 && layers << count <= max_rules);
}

Rule AnyOf(const std::vector<Rule>& rules, Grammar& grammar) {
  std::vector<Sequence> choices;
  choices.reserve(rules.size());
  for (const Rule rule : rules) choices.push_back({rule});
  return grammar.Either(std::move(choices));
}

bool IsAscii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

}  // namespace

// A repeated optional member is a blemish and a missing required one a fault, so the optional ones
// get a smaller share.
bool LetsMembersRepeat(const ObjectMembers& members, int64_t max_rules) {
  return !CanTrack(members.required.size() + members.optional.size(), members,
                   members.optional.empty() ? max_rules : max_rules / 8);
}

Rule ObjectRule(const ObjectMembers& members, const Punctuation& marks, int64_t max_rules,
                Grammar& grammar) {
  const auto required = static_cast<int>(members.required.size());
  std::vector<Rule> tracked, counted, repeatable;
  (CanTrack(required, members, max_rules) ? tracked : counted) = members.required;
  std::vector<Rule>& optional = LetsMembersRepeat(members, max_rules) ? repeatable : tracked;
  optional.insert(optional.end(), members.optional.begin(), members.optional.end());
  const Rule any_counted = AnyOf(counted, grammar);
  const Rule any_repeatable = AnyOf(repeatable, grammar);
  const Rule any_unlisted = AnyOf(members.unlisted, grammar);

  std::map<Written, Rule> rules;
  std::vector<Written> undefined;
  const auto rule_after = [&](Written written) {
    if (written.required == required) written.early_unlisted = 0;
    const auto [known, is_new] = rules.try_emplace(written);
    if (is_new) {
      known->second = grammar.Declare();
      undefined.push_back(written);
    }
    return known->second;
  };
  const auto choices_after = [&](Written written, Rule separator) {
    const auto [bits, count, early] = written;
    const bool is_complete = count == required;
    std::vector<Sequence> choices;
    const auto add = [&](Rule member, Written next) {
      choices.push_back({separator, member, rule_after(next)});
    };
    if (is_complete) choices.push_back({marks.close});
    if (!repeatable.empty()) add(any_repeatable, written);
    if (!counted.empty() && !is_complete) add(any_counted, {bits, count + 1, early});
    if (members.early && !is_complete) {
      if (early < members.early->max_count) add(members.early->member, {bits, count, early + 1});
    } else if (!members.unlisted.empty()) {
      add(any_unlisted, written);
    }
    for (int i = 0; i < std::ssize(tracked); ++i) {
      if ((bits >> i & 1) != 0) continue;
      add(tracked[i], {bits | 1U << i, count + (i < required ? 1 : 0), early});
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

std::string EscapedName(std::string_view name) {
  std::string escaped;
  AppendEscaped(name, escaped);
  return escaped;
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
