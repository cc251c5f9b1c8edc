// The rules for an object's members, which may come in any order.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/grammar/grammar.h"

namespace yoke {

// Each rule matches one whole member.
struct ObjectMembers {
  std::vector<Rule> required, optional;
  // Those with names that the schema does not list. They may repeat.
  std::vector<Rule> unlisted;
  // If present, only this may stand for those while a required member is missing.
  struct Early {
    Rule member;
    int max_count;
  };
  std::optional<Early> early;
};

struct Punctuation {
  Rule open, separator, close;
};

// To know which of n members have been written takes 2^n rules. Where that is over `max_rules`,
// optional members may repeat, and then the required ones are only counted, so they may repeat too.
Rule ObjectRule(const ObjectMembers& members, const Punctuation& marks, int64_t max_rules,
                Grammar& grammar);
bool LetsMembersRepeat(const ObjectMembers& members, int64_t max_rules);

// An object that lists no properties.
Rule MapRule(const std::vector<Rule>& members, CountRange count, const Punctuation& marks,
             Grammar& grammar);

// As a JSON string has it between its quotes.
std::string EscapedName(std::string_view name);

// Matches names, from their first character to the mark that closes them.
class NameRules {
 public:
  // A name consists of `characters` and matches of `escape`.
  NameRules(Grammar& grammar, const CharacterSet& characters, Rule escape,
            std::string_view closing);

  // Any name but `names`, which are given as they are written. Where a listed name has an escape or
  // a character that is not ASCII, another may be unable to depart from it there.
  Rule Except(std::vector<std::string> names);

 private:
  Rule StartingWithout(const std::string& bytes);

  Grammar& grammar_;
  const CharacterSet characters_;
  const Rule escape_, rest_, closing_;
  std::map<std::string, Rule> starting_without_;
};

}  // namespace yoke
