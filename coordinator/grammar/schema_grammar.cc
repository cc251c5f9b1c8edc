#include "coordinator/grammar/schema_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "coordinator/grammar/pattern_regex.h"
#include "coordinator/grammar/validator.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// The matcher follows every array or object of a union until their contents differ.
constexpr int kMaxStructuredBranches = 1024;

// How many unlisted members may come while a required one is missing, unless the schema says that
// there may be such. A model that was not shown the names finds them only once no others are
// allowed, and can lose itself in arrays and objects of its own, so it is held to scalars.
constexpr int kEarlyUnlisted = 4;
constexpr int kEarlyUnlistedIfNotShown = 2;
// Each takes an expression of its own to allow every spelling.
constexpr size_t kMaxRespeltNumbers = 64;

std::string WithCapitalEscapes(std::string json) {
  for (size_t at = json.find('\\'); at != std::string::npos; at = json.find('\\', at + 2)) {
    if (json[at + 1] != 'u') continue;
    json.replace(at + 2, 4, absl::AsciiStrToUpper(json.substr(at + 2, 4)));
  }
  return json;
}

// As the common writers of JSON have it: with or without \u escapes, \/ and a fraction of zero.
std::vector<std::string> Spellings(const Json& value) {
  const std::string ascii = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  std::set<std::string> texts;
  for (const std::string& text : {DumpJson(value), ascii, WithCapitalEscapes(ascii)}) {
    texts.insert({text, absl::StrReplaceAll(text, {{"/", "\\/"}})});
  }
  if (value.is_number_float() && ascii.ends_with(".0")) {
    texts.insert(ascii.substr(0, ascii.size() - 2));
  }
  return {texts.begin(), texts.end()};
}

// Some templates show earlier arguments as Python prints them, and their models follow suit.
std::string InPython(const Json& value) {
  return value.is_null() ? "None" : value == true ? "True" : "False";
}

Shape OfTypes(uint8_t types) {
  Shape shape({});
  shape.types = types;
  shape.number.is_integer = (types & kFraction) == 0;
  return shape;
}

uint8_t TypesOfValues(const Shape& shape) {
  if (shape.enumerated == nullptr) return shape.types;
  uint8_t types = 0;
  for (const Json& constant : *shape.enumerated->constants) types |= TypeOf(constant);
  return types & shape.types;
}

bool MentionsUnlisted(const Schema* schema) {
  return schema->object->additional_properties != nullptr ||
         schema->object->unevaluated_properties != nullptr ||
         !schema->object->pattern_properties.empty();
}

// The demands on an unlisted property. Its name matches a pattern of `owner`, unless that is null.
Conjunction OfUnlisted(const Shape& shape, const Schema* owner) {
  Conjunction value;
  for (const Schema* part : shape.parts) {
    const bool may_match = owner != nullptr && !part->object->pattern_properties.empty();
    if (!may_match) value.push_back(part->object->additional_properties);
  }
  std::erase(value, nullptr);
  if (!value.empty() || owner != nullptr) return value;
  for (const Schema* part : shape.parts) {
    if (part->conditions != nullptr) return {};  // They may evaluate further properties.
    if (part->object->unevaluated_properties != nullptr)
      value.push_back(part->object->unevaluated_properties);
  }
  return value.size() == 1 ? value : Conjunction();
}

}  // namespace

SchemaGrammar::SchemaGrammar(Grammar& grammar, const ArgumentTags* tags, ObjectFreedom freedom,
                             bool shows_names, GrammarCost max_cost, std::string_view string_quote)
    : grammar_(grammar),
      tags_(tags),
      freedom_(freedom),
      shows_names_(shows_names),
      max_cost_(max_cost),
      has_bare_keys_(!string_quote.empty()),
      quote_{.end = has_bare_keys_ ? string_quote : "\""},
      space_(grammar.Matching({R"([ \t\n\r]*)", 100})),
      json_strings_(grammar, has_bare_keys_ ? &quote_ : nullptr),
      json_names_(has_bare_keys_
                      ? NameRules(grammar,
                                  UnescapedJsonCharacters().Minus(CharacterSet::Of(U" ,:<{}")),
                                  grammar.Never(), "")
                      : NameRules(grammar, UnescapedJsonCharacters(), JsonEscape(grammar), "\"")) {
  if (tags == nullptr) return;
  tagged_strings_.emplace(grammar, tags);
  tagged_names_.emplace(grammar, UnescapedJsonCharacters().Minus(CharacterSet::Of(U"<>")),
                        grammar.Never(), "");
}

Rule SchemaGrammar::Arguments(const Schema* schema) {
  return RuleFor(schema != nullptr ? Conjunction{schema} : Conjunction(), Form::kArguments);
}

bool SchemaGrammar::Finish() {
  for (; !undefined_.empty(); undefined_.pop_front()) {
    const Key& key = *undefined_.front();
    grammar_.Define(rules_.at(key), Choices(key.first, key.second));
  }
  return has_fitted_;
}

std::vector<std::string> SchemaGrammar::KeysToTrack() const {
  if (!keys_may_repeat_ || has_patterned_keys_) return {};
  return {keys_.begin(), keys_.end()};
}

Rule SchemaGrammar::Spaced(std::string_view text) {
  const std::vector<std::string> parts = absl::StrSplit(std::string(text), '\n');
  Sequence sequence;
  for (bool is_first = true; const std::string& part : parts) {
    if (!std::exchange(is_first, false)) sequence.emplace_back(space_);
    if (!part.empty()) sequence.push_back(Text(part));
  }
  return grammar_.Concat(std::move(sequence));
}

bool SchemaGrammar::Affords(GrammarCost cost) {
  const bool fits = grammar_.cost() + cost <= max_cost_;
  has_fitted_ = has_fitted_ && fits;
  return fits && !budget_.is_spent();
}

Rule SchemaGrammar::RuleFor(Conjunction conjunction, Form form) {
  if (budget_.is_spent()) conjunction.clear();
  const auto [known, is_new] = rules_.try_emplace({Flatten(std::move(conjunction), budget_), form});
  if (is_new) {
    known->second = grammar_.Declare();
    undefined_.push_back(&known->first);
  }
  return known->second;
}

std::vector<Sequence> SchemaGrammar::Choices(const Conjunction& conjunction, Form form) {
  const std::optional<std::vector<Conjunction>> alternatives = Alternatives(conjunction, budget_);
  uint8_t loose_types = alternatives ? 0 : kAnyType;  // Those that are held to nothing more.
  uint8_t constant_types = 0;
  Constants constants;
  std::vector<Sequence> choices;
  const std::vector<Conjunction> none;
  const std::vector<Conjunction>& branches = alternatives ? *alternatives : none;
  const auto is_structured = [](const Conjunction& branch) {
    const Shape shape(branch);
    return shape.enumerated == nullptr && (shape.types & (kArray | kObject)) != 0;
  };
  const bool is_too_wide = std::ranges::count_if(branches, is_structured) > kMaxStructuredBranches;
  for (const Conjunction& branch : branches) {
    const Shape shape(branch);
    if ((is_too_wide && is_structured(branch)) || (!branch.empty() && !Affords(0))) {
      loose_types |= TypesOfValues(shape);
    } else if (shape.enumerated != nullptr && form != Form::kArguments) {
      constant_types |= TypesOfValues(shape);
      AddConstants(shape, form, constants);
    } else {
      choices.push_back({Values(shape, form)});
    }
  }
  std::ranges::sort(constants.bare);
  std::ranges::sort(constants.json);
  if (constant_types != 0 &&
      !Affords(Grammar::CostOfLiterals(constants.bare) + Grammar::CostOfLiterals(constants.json))) {
    loose_types |= constant_types;
  } else if (constant_types != 0) {
    choices.push_back({AnyOfConstants(std::move(constants), form)});
  }
  if (loose_types != 0) choices.push_back({Values(OfTypes(loose_types), form)});
  return choices;
}

void SchemaGrammar::AddConstants(const Shape& shape, Form form, Constants& constants) {
  const bool is_tagged = form == Form::kTagged;
  for (const Json& value : *shape.enumerated->constants) {
    const auto allows_value = [&](const Schema* part) {
      budget_.Spend(part != shape.enumerated && part->constants ? std::ssize(*part->constants) : 1);
      return budget_.is_spent() || AllowsConstant(*part, value);
    };
    if (form == Form::kName && !value.is_string()) continue;
    if (!std::ranges::all_of(shape.parts, allows_value)) continue;
    if (value.is_string() && is_tagged) {
      constants.bare.push_back(value.get<std::string>());
    } else if (!value.is_structured()) {
      std::ranges::move(Spell(value), std::back_inserter(constants.json));
      if (value.is_number() && constants.others.size() < kMaxRespeltNumbers) {
        const NumberBound bound = {value.get<long double>()};
        constants.others.push_back({NumberRule(
            {.range = {bound, bound}, .is_integer = value.is_number_integer()}, grammar_)});
      }
      if (is_tagged && !value.is_number()) constants.json.push_back(InPython(value));
    } else if (Affords(std::ssize(DumpJson(value)) * 2)) {
      constants.others.push_back({Constant(value)});
    } else {
      constants.others.push_back({NonStrings(OfTypes(kArray | kObject))});
      return;
    }
  }
}

Rule SchemaGrammar::AnyOfConstants(Constants constants, Form form) {
  Grammar& g = grammar_;
  constants.others.push_back({g.Literals(std::move(constants.json))});
  const Rule json = g.Either(std::move(constants.others));
  if (form != Form::kTagged) return json;
  const Rule padding = g.Literals({"", std::string(tags_->padding)});
  return g.Either({{TaggedJson(json)},
                   {Spaced(tags_->before_string), padding, g.Literals(std::move(constants.bare)),
                    padding, g.Literal(tags_->end)}});
}

std::vector<std::string> SchemaGrammar::Spell(const Json& scalar) const {
  if (!has_bare_keys_ || !scalar.is_string()) return Spellings(scalar);
  return {std::string(quote_.end).append(scalar.get<std::string>()).append(quote_.end)};
}

Rule SchemaGrammar::Constant(const Json& value) {
  Grammar& g = grammar_;
  if (!value.is_structured()) return g.Literals(Spell(value));
  if (value.is_object()) {
    ObjectMembers members;
    for (const auto& [name, child] : value.items()) {
      members.required.push_back(
          g.Concat({ListedKey(name), space_, Mark(":"), Constant(child), space_}));
    }
    return Members(members, Braces());
  }
  Sequence sequence = {Text("[")};
  for (const Json& item : value) {
    if (sequence.size() > 1) sequence.emplace_back(Mark(","));
    sequence.emplace_back(Constant(item));
  }
  sequence.push_back(Text("]"));
  return g.Concat(std::move(sequence));
}

Rule SchemaGrammar::TaggedJson(Rule value) {
  const Rule margin = grammar_.Literals({"", std::string(tags_->padding)});
  return grammar_.Concat(
      {Spaced(tags_->before_json), margin, value, margin, grammar_.Literal(tags_->end)});
}

Rule SchemaGrammar::Values(const Shape& shape, Form form) {
  Grammar& g = grammar_;
  if (form == Form::kArguments) {
    return (shape.types & kObject) != 0 ? Object(shape, tags_ != nullptr) : g.Never();
  }
  std::vector<Sequence> choices;
  if ((shape.types & kString) != 0) choices.push_back({String(shape, form == Form::kTagged)});
  if (form == Form::kJson && shape.types != kString) choices.push_back({NonStrings(shape)});
  if (form == Form::kTagged && shape.types != kString) {
    std::vector<std::string> python;
    for (const Json& value : {Json(), Json(true), Json(false)}) {
      if ((shape.types & TypeOf(value)) != 0) python.push_back(InPython(value));
    }
    choices.push_back({TaggedJson(g.Either({{NonStrings(shape)}, {g.Literals(python)}}))});
  }
  return g.Either(std::move(choices));
}

Rule SchemaGrammar::NonStrings(const Shape& shape) {
  std::vector<Sequence> choices;
  const auto has = [&](int types) { return (shape.types & types) != 0; };
  if (has(kNull)) choices.push_back({grammar_.Literal("null")});
  if (has(kBoolean)) choices.push_back({grammar_.Literals({"false", "true"})});
  if (has(kInteger | kFraction)) choices.push_back({NumberRule(shape.number, grammar_)});
  if (has(kArray)) choices.push_back({Array(shape)});
  if (has(kObject)) choices.push_back({Object(shape, /*is_tagged=*/false)});
  return grammar_.Either(std::move(choices));
}

Rule SchemaGrammar::String(const Shape& shape, bool is_tagged) {
  StringRules& rules = is_tagged ? *tagged_strings_ : json_strings_;
  const std::optional<Rule> matching =
      shape.pattern != nullptr ? rules.Matching(*shape.pattern, shape.length) : std::nullopt;
  const Rule rest = matching ? *matching : rules.WithLength(shape.length);
  if (!is_tagged) return grammar_.Concat({grammar_.Literal(quote_.end), rest});
  // A free string may lack the padding, which elsewhere could not be told from its characters.
  const bool is_free = !matching && shape.length == CountRange();
  return grammar_.Concat(
      {Spaced(tags_->before_string), grammar_.Literal(is_free ? "" : tags_->padding), rest});
}

Rule SchemaGrammar::Array(const Shape& shape) {
  Grammar& g = grammar_;
  const auto [min, max] = shape.item_count;
  if (min > max) return g.Never();
  const size_t prefix_items = shape.prefix_items;
  if (prefix_items > 0 && !Affords(static_cast<GrammarCost>(prefix_items) * 10)) {
    return Array(OfTypes(kArray));
  }
  const auto item = [&](size_t index) {
    budget_.Spend(std::ssize(shape.parts));
    return g.Concat({RuleFor(shape.OfItem(index), Form::kJson), space_});
  };
  // The first item has no comma, so it counts among the leading ones even without a prefix.
  const int64_t leading = std::min(std::max<int64_t>(static_cast<int64_t>(prefix_items), 1), max);
  const CountRange more = {std::max<int64_t>(min - leading, 0),
                           max == CountRange::kUnbounded ? max : max - leading};
  const Rule close = g.Literal("]");
  Rule rest = g.Concat({g.Repeat(g.Concat({Mark(","), item(prefix_items)}), more), close});
  for (int64_t i = leading - 1; i >= 0; --i) {
    rest =
        g.Either({{i > 0 ? Mark(",") : g.Empty(), item(i), rest}, {i >= min ? close : g.Never()}});
  }
  return g.Concat({Mark("["), rest});
}

Rule SchemaGrammar::Object(const Shape& shape, bool is_tagged) {
  Grammar& g = grammar_;
  std::set<std::string_view> required, seen;
  std::vector<std::string_view> names;
  GrammarCost cost = 0;
  const auto add_name = [&](std::string_view name) {
    budget_.Spend(1);
    if (!seen.insert(name).second) return;
    names.push_back(name);
    cost += std::ssize(name) * (freedom_.has_unlisted ? 8 : 1) + 16;
  };
  for (const Schema* part : shape.parts) {
    for (const auto& [name, value] : part->object->properties) add_name(name);
    required.insert(part->object->required.begin(), part->object->required.end());
  }
  std::ranges::for_each(required, add_name);
  for (const Schema* part : shape.parts) {
    budget_.Spend(std::ssize(names) * (1 + std::ssize(part->object->pattern_properties)));
  }
  if (!names.empty() && !Affords(cost)) return Object(OfTypes(kObject), is_tagged);

  ObjectMembers members;
  for (const std::string_view name : names) {
    (required.contains(name) ? members.required : members.optional)
        .push_back(ListedMember(name, budget_.is_spent() ? Conjunction() : shape.OfProperty(name),
                                is_tagged));
  }
  if (names.empty() || freedom_.has_unlisted) {
    members.unlisted = UnlistedMembers(shape, names, is_tagged);
  }
  if (!members.unlisted.empty() && !required.empty() &&
      std::ranges::none_of(shape.parts, MentionsUnlisted)) {
    members.early = {members.unlisted.front(), kEarlyUnlisted};
    if (!shows_names_ && !is_tagged) {
      const Rule scalar = Values(OfTypes(kAnyType & ~(kArray | kObject)), Form::kJson);
      members.early = {MemberWith(OtherName(names, false), scalar, false),
                       kEarlyUnlistedIfNotShown};
    }
  }
  const Punctuation marks = is_tagged ? Punctuation{g.Empty(), g.Empty(), g.Empty()} : Braces();
  if (names.empty()) return MapRule(members.unlisted, shape.property_count, marks, g);
  return Members(members, marks);
}

Rule SchemaGrammar::Members(const ObjectMembers& members, const Punctuation& marks) {
  keys_may_repeat_ = keys_may_repeat_ || LetsMembersRepeat(members, freedom_.max_order_rules);
  return ObjectRule(members, marks, freedom_.max_order_rules, grammar_);
}

Rule SchemaGrammar::ListedKey(std::string_view name) {
  if (has_bare_keys_) return grammar_.Literal(name);
  std::vector<std::string> spellings = Spellings(Json(name));
  for (const std::string& spelling : spellings)
    keys_.insert(spelling.substr(1, spelling.size() - 2));
  return grammar_.Literals(std::move(spellings));
}

Rule SchemaGrammar::ListedMember(std::string_view name, Conjunction value, bool is_tagged) {
  const Symbol spelling =
      is_tagged ? Text(std::string(tags_->before_name).append(name)) : ListedKey(name);
  return Member({spelling}, std::move(value), is_tagged);
}

std::vector<Rule> SchemaGrammar::UnlistedMembers(const Shape& shape,
                                                 const std::vector<std::string_view>& listed,
                                                 bool is_tagged) {
  std::vector<Rule> members;
  Conjunction name_schemas;
  const bool has_json_names = !is_tagged && !has_bare_keys_;
  for (const Schema* part : shape.parts) {
    if (part->object->property_names != nullptr)
      name_schemas.push_back(part->object->property_names);
    for (const auto& [pattern, schema] : part->object->pattern_properties) {
      const std::optional<Rule> name =
          has_json_names && Affords(0) ? json_strings_.Matching(*pattern, {}) : std::nullopt;
      if (!name) return {Member(OtherName(listed, is_tagged), {}, is_tagged)};
      has_patterned_keys_ = has_patterned_keys_ || !listed.empty();
      Conjunction value = OfUnlisted(shape, part);
      value.push_back(schema);
      members.push_back(Member({grammar_.Literal("\""), *name}, std::move(value), is_tagged));
    }
  }
  Conjunction value = OfUnlisted(shape, nullptr);
  if (std::ranges::count(value, 0, &Schema::types) > 0) return members;
  const bool uses_name_schemas = !name_schemas.empty() && listed.empty() && has_json_names;
  members.push_back(Member(uses_name_schemas ? Sequence{RuleFor(name_schemas, Form::kName)}
                                             : OtherName(listed, is_tagged),
                           std::move(value), is_tagged));
  return members;
}

Sequence SchemaGrammar::OtherName(const std::vector<std::string_view>& listed, bool is_tagged) {
  std::vector<std::string> spellings;
  spellings.reserve(listed.size());
  for (const std::string_view name : listed) {
    spellings.push_back(is_tagged || has_bare_keys_ ? std::string(name) : EscapedName(name));
  }
  const std::string_view opening = has_bare_keys_ ? "" : "\"";
  return {grammar_.Literal(is_tagged ? tags_->before_name : opening),
          (is_tagged ? *tagged_names_ : json_names_).Except(std::move(spellings))};
}

Rule SchemaGrammar::Member(Sequence name, Conjunction value, bool is_tagged) {
  const Rule rule = RuleFor(std::move(value), is_tagged ? Form::kTagged : Form::kJson);
  return MemberWith(std::move(name), rule, is_tagged);
}

Rule SchemaGrammar::MemberWith(Sequence name, Rule value, bool is_tagged) {
  const Sequence rest = is_tagged ? Sequence{value, Spaced(tags_->after)}
                                  : Sequence{space_, Mark(":"), value, space_};
  name.insert(name.end(), rest.begin(), rest.end());
  return grammar_.Concat(std::move(name));
}

}  // namespace yoke
