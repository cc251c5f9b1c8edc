// The grammar of the values that schemas allow.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "coordinator/chat/call_layout.h"
#include "coordinator/grammar/grammar.h"
#include "coordinator/grammar/object_rules.h"
#include "coordinator/grammar/shape.h"
#include "coordinator/grammar/string_rules.h"

namespace yoke {

// How many rules to spend on the freedom of objects.
struct ObjectFreedom {
  int64_t max_order_rules;  // For each object; see ObjectRule().
  bool has_unlisted;        // Whether unlisted properties may stand beside listed ones.
};

// XGrammar's own converter cannot both free the order of properties and require them, and ignores
// some keywords in silence, so the rules are built here. They may allow invalid values, so the
// finished reply must be validated.
class SchemaGrammar {
 public:
  // `tags` says how arguments are written, and is null if they are JSON. It must outlive this, as
  // must `grammar` and the schemas. `shows_names` says whether the model has seen their names.
  // For `string_quote`, which excludes tags, see CallLayout.
  SchemaGrammar(Grammar& grammar, const ArgumentTags* tags, ObjectFreedom freedom, bool shows_names,
                GrammarCost max_cost, std::string_view string_quote = {});

  // These rules are defined only by Finish().
  Rule JsonValue(const Schema& schema) { return RuleFor({&schema}, Form::kJson); }
  // A null schema allows any arguments.
  Rule Arguments(const Schema* schema);

  // Defines the rules, outer values first. Once the grammar's cost reaches `max_cost`, values are
  // held only to their types, and the result is false.
  bool Finish();

  // The listed names as JSON spells them, sorted, if some object's rules let one of them repeat.
  // Empty too if patterns give names, since these are then not all that is known.
  std::vector<std::string> KeysToTrack() const;

  // `text`, with any white space in the place of each line break.
  Rule Spaced(std::string_view text);

 private:
  enum class Form : uint8_t {
    kJson,
    kName,       // Only the strings, as JSON.
    kArguments,  // Only the objects, as a call writes them.
    kTagged,     // One argument, from after its name to the end of its closing tag.
  };
  using Key = std::pair<Conjunction, Form>;

  Rule RuleFor(Conjunction conjunction, Form form);
  std::vector<Sequence> Choices(const Conjunction& conjunction, Form form);
  // By form, since an argument's tags differ for a string.
  struct Constants {
    std::vector<std::string> bare, json;
    std::vector<Sequence> others;
  };
  void AddConstants(const Shape& shape, Form form, Constants& constants);
  Rule AnyOfConstants(Constants constants, Form form);
  std::vector<std::string> Spell(const Schema::Json& scalar) const;
  Rule Constant(const Schema::Json& value);
  Rule TaggedJson(Rule value);
  Rule Values(const Shape& shape, Form form);
  Rule NonStrings(const Shape& shape);
  Rule String(const Shape& shape, bool is_tagged);
  Rule Array(const Shape& shape);
  Rule Object(const Shape& shape, bool is_tagged);
  Rule ListedKey(std::string_view name);
  Rule ListedMember(std::string_view name, Conjunction value, bool is_tagged);
  std::vector<Rule> UnlistedMembers(const Shape& shape, const std::vector<std::string_view>& listed,
                                    bool is_tagged);
  Rule Member(Sequence name, Conjunction value, bool is_tagged);
  Rule MemberWith(Sequence name, Rule value, bool is_tagged);
  Sequence OtherName(const std::vector<std::string_view>& listed, bool is_tagged);
  Rule Members(const ObjectMembers& members, const Punctuation& marks);
  Punctuation Braces() { return {Mark("{"), Mark(","), grammar_.Literal("}")}; }
  Rule Mark(std::string_view mark) { return grammar_.Concat({Text(mark), space_}); }
  bool Affords(GrammarCost cost);

  Grammar& grammar_;
  const ArgumentTags* const tags_;
  const ObjectFreedom freedom_;
  const bool shows_names_;
  const GrammarCost max_cost_;
  const bool has_bare_keys_;
  const ArgumentTags quote_;  // Its `end` stands on both sides of a string.
  const Rule space_;
  StringRules json_strings_;
  NameRules json_names_;
  std::optional<StringRules> tagged_strings_;
  std::optional<NameRules> tagged_names_;
  std::map<Key, Rule> rules_;
  std::deque<const Key*> undefined_;
  std::set<std::string> keys_;
  bool keys_may_repeat_ = false, has_patterned_keys_ = false;
  WorkBudget budget_;
  bool has_fitted_ = true;
};

}  // namespace yoke
