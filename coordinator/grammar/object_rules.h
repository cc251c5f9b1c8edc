// The rules for an object's members, which may come in any order.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "coordinator/grammar/grammar.h"

namespace yoke {

// Each rule matches one whole member.
struct ObjectMembers {
  std::vector<Rule> required, optional;
  // Those with names that the schema does not list. They may repeat.
  std::vector<Rule> unlisted;
  bool unlisted_come_last = false;  // Only once every required member has been written.
};

struct Punctuation {
  Rule open, separator, close;
};

// To know which of n members have been written takes 2^n rules. Where that is over `max_rules`,
// optional members may repeat, and then each required one may come only a few places early.
Rule ObjectRule(const ObjectMembers& members, const Punctuation& marks, int64_t max_rules,
                Grammar& grammar);

// An object that lists no properties.
Rule MapRule(const std::vector<Rule>& members, CountRange count, const Punctuation& marks,
             Grammar& grammar);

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
