#include "coordinator/grammar/grammar.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace yoke {
namespace {

constexpr GrammarCost kRuleCost = 2;
constexpr GrammarCost kExcludedByteCost = 20;
// Some of XGrammar's work on a rule is quadratic in its length.
constexpr size_t kLiteralBytesPerRule = 2048;

size_t IndexOf(Rule rule) { return static_cast<size_t>(rule); }
std::string NameOf(Rule rule) { return absl::StrCat("r", IndexOf(rule)); }

std::string Quoted(std::string_view text) {
  std::string quoted = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') quoted += '\\';
    if (static_cast<uint8_t>(byte) < ' ') {
      absl::StrAppendFormat(&quoted, "\\u%04X", byte);
    } else {
      quoted += byte;
    }
  }
  return quoted + "\"";
}

std::string Spell(const Sequence& sequence) {
  if (sequence.empty()) return Quoted("");
  return absl::StrJoin(sequence, " ", [](std::string* out, const Symbol& symbol) {
    *out += symbol.rule ? NameOf(*symbol.rule) : symbol.terminal;
  });
}

size_t CommonPrefix(std::string_view a, std::string_view b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

}  // namespace

GrammarCost CostOfPosition(const CharacterSet& characters) {
  int letters = 0;
  for (char32_t letter = 'a'; letter <= 'z'; ++letter)
    letters += characters.Contains(letter) ? 1 : 0;
  const GrammarCost cost = 1 + std::ssize(characters.ranges()) + letters * letters / 4 +
                           (characters.Contains('T') ? 50 : 0);
  // A third of a vocabulary starts with a space, and another third is not ASCII.
  return cost + (characters.Contains(' ') ? cost : 0) + (characters.Contains(U'中') ? 200 : 0);
}

Symbol Text(std::string_view text) { return {Quoted(text), std::ssize(text)}; }

Symbol OneOf(const CharacterSet& characters) {
  std::string ranges;
  for (const auto [first, last] : characters.ranges()) {
    absl::StrAppendFormat(&ranges, "\\U%08X-\\U%08X", uint32_t{first}, uint32_t{last});
  }
  return {"[" + ranges + "]", CostOfPosition(characters)};
}

Rule Grammar::Declare() {
  rules_.emplace_back();
  cost_ += kRuleCost;
  return static_cast<Rule>(rules_.size() - 1);
}

void Grammar::Define(Rule rule, std::vector<Sequence> alternatives) {
  for (const Sequence& sequence : alternatives) {
    cost_ += 1 + std::ssize(sequence) / 2;  // For the memory that parsing the EBNF takes.
    for (const Symbol& symbol : sequence) cost_ += symbol.cost;
  }
  rules_[IndexOf(rule)].alternatives = std::move(alternatives);
}

Rule Grammar::Either(std::vector<Sequence> alternatives) {
  if (alternatives.size() == 1 && alternatives[0].size() == 1) {
    if (const std::optional<Rule> only = alternatives[0][0].rule) return *only;
  }
  std::string body;
  for (const Sequence& sequence : alternatives) absl::StrAppend(&body, Spell(sequence), "|");
  const auto [known, is_new] = by_body_.try_emplace(std::move(body));
  if (is_new) Define(known->second = Declare(), std::move(alternatives));
  return known->second;
}

// XGrammar merges the common prefixes of a rule's alternatives.
GrammarCost Grammar::CostOfLiterals(const std::vector<std::string>& texts) {
  size_t cost = 0;
  for (std::string_view before; const std::string& text : texts) {
    cost += 1 + text.size() - CommonPrefix(before, text) * 7 / 8;
    before = text;
  }
  return static_cast<GrammarCost>(cost);
}

Rule Grammar::Literals(std::vector<std::string> texts) {
  std::ranges::sort(texts);
  texts.erase(std::unique(texts.begin(), texts.end()), texts.end());
  const GrammarCost cost_before = cost_;
  std::vector<Sequence> groups, group;
  for (size_t bytes = 0; const std::string& text : texts) {
    group.push_back({Text(text)});
    bytes += text.size();
    if (bytes < kLiteralBytesPerRule && &text != &texts.back()) continue;
    groups.push_back({Either(std::exchange(group, {}))});
    bytes = 0;
  }
  cost_ = std::min(cost_, cost_before + CostOfLiterals(texts));
  return Either(std::move(groups));
}

Rule Grammar::Macro(std::string call, GrammarCost cost) {
  const Rule rule = Concat({Symbol(std::move(call), cost)});
  rules_[IndexOf(rule)].is_macro = true;
  return rule;
}

Rule Grammar::Matching(const Regex& regex) {
  // XGrammar's ? skips to a state within its operand, so (\.[0-9]+)? would match "5".
  const std::string source = absl::StrReplaceAll(regex.source, {{"?", "{0,1}"}});
  return Macro("Regex(" + Quoted(source) + ")", regex.cost);
}

Rule Grammar::TextWithout(const std::vector<std::string>& excluded) {
  std::string list;
  for (const std::string& text : excluded) absl::StrAppend(&list, Quoted(text), ",");
  return Macro("TagDispatch(excludes=(" + list + "), loop_after_dispatch=false)",
               std::ssize(list) * kExcludedByteCost);
}

Rule Grammar::Exactly(Rule item, int64_t count) {
  if (count <= 1) return count == 0 ? Empty() : item;
  const auto [known, is_new] = exactly_.try_emplace({item, count});
  if (is_new) {
    const auto head = static_cast<int64_t>(std::bit_floor<uint64_t>(count - 1));
    known->second = Concat({Exactly(item, head), Exactly(item, count - head)});
  }
  return known->second;
}

Rule Grammar::UpTo(Rule item, int64_t count) {
  if (count == 0) return Empty();
  const auto [known, is_new] = up_to_.try_emplace({item, count});
  if (is_new && count == CountRange::kUnbounded) {
    known->second = Declare();
    Define(known->second, {{}, {item, known->second}});
  } else if (is_new) {
    const auto head = static_cast<int64_t>(std::bit_floor<uint64_t>(count));
    known->second =
        Either({{UpTo(item, head - 1)}, {Exactly(item, head), UpTo(item, count - head)}});
  }
  return known->second;
}

Rule Grammar::Repeat(Rule item, CountRange count) {
  // No reply is this long.
  constexpr int64_t kEndless = 1 << 24;
  if (count.min > count.max) return Never();
  const Rule more =
      UpTo(item, count.max > kEndless ? CountRange::kUnbounded : count.max - count.min);
  return count.min == 0 ? more : Concat({Exactly(item, std::min(count.min, kEndless)), more});
}

Rule Grammar::WithLookahead(std::vector<Sequence> alternatives, Rule lookahead) {
  const Rule rule = Declare();
  Define(rule, std::move(alternatives));
  rules_[IndexOf(rule)].lookahead = lookahead;
  // XGrammar trusts a lookahead only on a rule that is used once, and not at the end of another.
  return Concat({rule, Empty()});
}

std::vector<bool> Grammar::FindProductive() const {
  struct Alternative {
    size_t rule;
    int unproven = 0;  // Its symbols that are not yet known to be productive.
  };
  std::vector<Alternative> alternatives;
  std::vector<std::vector<size_t>> users(rules_.size());
  std::vector<size_t> proven;
  for (size_t rule = 0; rule < rules_.size(); ++rule) {
    for (const Sequence& sequence : rules_[rule].alternatives) {
      Alternative& alternative = alternatives.emplace_back(Alternative{rule});
      for (const Symbol& symbol : sequence) {
        if (!symbol.rule) continue;
        users[IndexOf(*symbol.rule)].push_back(alternatives.size() - 1);
        ++alternative.unproven;
      }
      if (alternative.unproven == 0) proven.push_back(rule);
    }
  }
  std::vector<bool> productive(rules_.size());
  while (!proven.empty()) {
    const size_t rule = proven.back();
    proven.pop_back();
    if (productive[rule]) continue;
    productive[rule] = true;
    for (const size_t user : users[rule]) {
      if (--alternatives[user].unproven == 0) proven.push_back(alternatives[user].rule);
    }
  }
  return productive;
}

std::string Grammar::ToEbnf(Rule root) const {
  const std::vector<bool> productive = FindProductive();
  const auto is_dead = [&](const Symbol& s) { return s.rule && !productive[IndexOf(*s.rule)]; };
  std::vector<bool> reached(rules_.size());
  std::vector<Rule> unwritten;
  const auto reach = [&](std::optional<Rule> rule) {
    if (!rule || reached[IndexOf(*rule)]) return;
    reached[IndexOf(*rule)] = true;
    unwritten.push_back(*rule);
  };
  std::string ebnf = "root ::= " + NameOf(root) + "\n";
  for (reach(root); !unwritten.empty();) {
    const std::string name = NameOf(unwritten.back());
    const Definition& definition = rules_[IndexOf(unwritten.back())];
    unwritten.pop_back();
    std::vector<std::string> body;
    bool is_leaf = !definition.is_macro;
    for (const Sequence& sequence : definition.alternatives) {
      if (std::ranges::any_of(sequence, is_dead)) continue;
      body.push_back(Spell(sequence));
      for (const Symbol& symbol : sequence) {
        reach(symbol.rule);
        is_leaf = is_leaf && !symbol.rule;
      }
    }
    // XGrammar copies a rule of terminals into each rule that starts with it, and compiles every
    // copy. This gives it one place to copy to.
    if (is_leaf) absl::StrAppend(&ebnf, name, " ::= ", name, "_leaf\n");
    absl::StrAppend(&ebnf, name, is_leaf ? "_leaf" : "", " ::= ", absl::StrJoin(body, " | "));
    if (definition.lookahead) absl::StrAppend(&ebnf, " (=", NameOf(*definition.lookahead), ")");
    reach(definition.lookahead);
    ebnf += '\n';
  }
  return ebnf;
}

}  // namespace yoke
