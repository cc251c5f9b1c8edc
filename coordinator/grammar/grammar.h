// Builds a context-free grammar, and writes it in XGrammar's EBNF.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/grammar/character_set.h"
#include "coordinator/grammar/schema.h"

namespace yoke {

// XGrammar compiles a token mask for each position in a terminal, and cannot be interrupted. So a
// grammar keeps an estimate of that work, in units of one literal byte. A position that starts
// many tokens costs far more, which is why such terminals are put in rules that are shared.
using GrammarCost = int64_t;

GrammarCost CostOfPosition(const CharacterSet& characters);

// An expression in the syntax of XGrammar's Regex(). Every ? in it is a quantifier, and it has no
// {n,}, which XGrammar gets wrong for an operand with alternatives.
struct Regex {
  std::string source;
  GrammarCost cost = 0;
};

enum class Rule : int {};

// A rule, or a terminal.
struct Symbol {
  Symbol(Rule rule) : rule(rule) {}  // NOLINT(google-explicit-constructor)
  Symbol(std::string terminal, GrammarCost cost) : terminal(std::move(terminal)), cost(cost) {}

  std::optional<Rule> rule;
  std::string terminal;  // As EBNF.
  GrammarCost cost = 0;
};

// `text` must be valid UTF-8.
Symbol Text(std::string_view text);
// `characters` must not be empty.
Symbol OneOf(const CharacterSet& characters);

using Sequence = std::vector<Symbol>;

// Equal rules are made only once. A rule with no alternatives matches nothing.
class Grammar {
 public:
  // For rules that recur.
  Rule Declare();
  void Define(Rule rule, std::vector<Sequence> alternatives);

  Rule Either(std::vector<Sequence> alternatives);
  Rule Concat(Sequence sequence) { return Either({std::move(sequence)}); }
  Rule Never() { return Either({}); }
  Rule Empty() { return Concat({}); }
  Rule Literal(std::string_view text) { return Concat({Text(text)}); }
  Rule Literals(std::vector<std::string> texts);
  Rule Matching(const Regex& regex);
  // Any bytes that contain none of `excluded`.
  Rule TextWithout(const std::vector<std::string>& excluded);
  // Takes a number of rules that is logarithmic in the counts. `item` must not be empty.
  Rule Repeat(Rule item, CountRange count);

  // Matches as `alternatives` do, which must refer to a rule. The caller promises that whatever
  // follows begins with a match of `lookahead`, and that any proper prefix of such a match may
  // follow. A token that runs on into it is then decided when compiling, and not at every step.
  Rule WithLookahead(std::vector<Sequence> alternatives, Rule lookahead);

  GrammarCost cost() const { return cost_; }
  // What Literals() would add to it. `texts` must be sorted.
  static GrammarCost CostOfLiterals(const std::vector<std::string>& texts);

  // For each rule, whether it matches any text.
  std::vector<bool> FindProductive() const;
  // Leaves out what matches nothing, so that every prefix which it allows can be completed. `root`
  // must be productive.
  std::string ToEbnf(Rule root) const;

 private:
  struct Definition {
    std::vector<Sequence> alternatives;
    std::optional<Rule> lookahead;
    bool is_macro = false;  // Its one terminal is a call, such as Regex().
  };

  Rule Macro(std::string call, GrammarCost cost);
  Rule Exactly(Rule item, int64_t count);
  Rule UpTo(Rule item, int64_t count);

  std::vector<Definition> rules_;
  std::map<std::string, Rule> by_body_;
  std::map<std::pair<Rule, int64_t>, Rule> exactly_, up_to_;
  GrammarCost cost_ = 0;
};

}  // namespace yoke
