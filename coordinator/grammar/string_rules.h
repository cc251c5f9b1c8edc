// The rules for strings, either in JSON or bare between an argument's tags.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "coordinator/chat/call_layout.h"
#include "coordinator/grammar/grammar.h"

namespace yoke {

// Each rule starts after the opening quote, or the tag and any padding, and includes the closing
// one.
class StringRules {
 public:
  // For JSON if `tags` is null. Both must outlive this.
  StringRules(Grammar& grammar, const ArgumentTags* tags);

  Rule WithLength(CountRange length);
  // Absent if the grammar cannot follow `pattern`.
  std::optional<Rule> Matching(const Pattern& pattern, CountRange length);

 private:
  Rule Any();
  Rule BareText();
  Rule Counted(CountRange length);
  Rule Step();

  Grammar& grammar_;
  const ArgumentTags* const tags_;
  const std::string closing_;
  const CharacterSet plain_;  // The characters that need no further thought.
  const Rule special_;        // An escape in JSON, or a "<" that does not start the closing tag.
  std::optional<Rule> any_, step_;
  std::map<CountRange, Rule> counted_;
  std::map<std::pair<const Pattern*, CountRange>, std::optional<Rule>> matching_;
};

// An escape in a JSON string.
Rule JsonEscape(Grammar& grammar);

}  // namespace yoke
