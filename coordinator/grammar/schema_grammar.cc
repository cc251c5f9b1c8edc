#include "coordinator/grammar/schema_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/grammar/pattern_regex.h"
#include "coordinator/grammar/validator.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// The matcher follows every array or object of a union until their contents differ.
constexpr int kMaxStructuredBranches = 1024;

// As it is, and also with \u escapes or without a fraction of zero, if that differs.
std::vector<std::string> Spellings(const Json& value) {
  std::vector<std::string> texts = {DumpJson(value),
                                    value.dump(-1, ' ', true, Json::error_handler_t::replace)};
  if (value.is_number_float() && texts[1].ends_with(".0")) texts[1].resize(texts[1].size() - 2);
  if (texts[0] == texts[1]) texts.pop_back();
  return texts;
}

// An array or object, with `space` after each comma and colon.
void AppendConstant(const Json& value, Rule space, Sequence& sequence) {
  if (!value.is_structured()) {
    sequence.push_back(Text(DumpJson(value)));
    return;
  }
  sequence.push_back(Text(value.is_array() ? "[" : "{"));
  for (bool is_first = true; const auto& [name, child] : value.items()) {
    if (!std::exchange(is_first, false)) sequence.insert(sequence.end(), {Text(","), space});
    if (value.is_object()) sequence.insert(sequence.end(), {Text(DumpJson(name) + ":"), space});
    AppendConstant(child, space, sequence);
  }
  sequence.push_back(Text(value.is_array() ? "]" : "}"));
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
  return schema->additional_properties != nullptr || schema->unevaluated_properties != nullptr ||
         !schema->pattern_properties.empty();
}

// The demands on an unlisted property. Its name matches a pattern of `owner`, unless that is null.
Conjunction OfUnlisted(const Shape& shape, const Schema* owner) {
  Conjunction value;
  for (const Schema* part : shape.parts) {
    const bool may_match = owner != nullptr && !part->pattern_properties.empty();
    if (!may_match) value.push_back(part->additional_properties);
  }
  std::erase(value, nullptr);
  if (!value.empty() || owner != nullptr) return value;
  for (const Schema* part : shape.parts) {
    if (part->conditions != nullptr) return {};  // They may evaluate further properties.
    if (part->unevaluated_properties != nullptr) value.push_back(part->unevaluated_properties);
  }
  return value.size() == 1 ? value : Conjunction();
}

}  // namespace

SchemaGrammar::SchemaGrammar(Grammar& grammar, const ArgumentTags* tags, ObjectFreedom freedom,
                             GrammarCost max_cost)
    : grammar_(grammar),
      tags_(tags),
      freedom_(freedom),
      max_cost_(max_cost),
      space_(grammar.Matching({R"([ \t\n\r]*)", 100})),
      json_strings_(grammar, nullptr),
      json_names_(grammar, UnescapedJsonCharacters(), JsonEscape(grammar), "\"") {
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
  std::vector<std::string> constants;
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
      AddConstants(shape, form, constants, choices);
    } else {
      choices.push_back({Values(shape, form)});
    }
  }
  std::ranges::sort(constants);
  if (!constants.empty() && !Affords(Grammar::CostOfLiterals(constants))) {
    loose_types |= constant_types;
  } else if (!constants.empty()) {
    choices.push_back({grammar_.Literals(std::move(constants))});
  }
  if (loose_types != 0) choices.push_back({Values(OfTypes(loose_types), form)});
  return choices;
}

void SchemaGrammar::AddConstants(const Shape& shape, Form form, std::vector<std::string>& texts,
                                 std::vector<Sequence>& choices) {
  const bool is_tagged = form == Form::kTagged;
  const std::string before(is_tagged ? tags_->before_json : "");
  const std::string after = is_tagged ? tagged_strings_->closing() : "";
  for (const Json& value : *shape.enumerated->constants) {
    const auto allows_value = [&](const Schema* part) {
      budget_.Spend(part != shape.enumerated && part->constants ? std::ssize(*part->constants) : 1);
      return budget_.is_spent() || AllowsConstant(*part, value);
    };
    if (form == Form::kName && !value.is_string()) continue;
    if (!std::ranges::all_of(shape.parts, allows_value)) continue;
    if (value.is_string() && is_tagged) {
      texts.push_back(std::string(tags_->before_string) + value.get<std::string>() + after);
    } else if (!value.is_structured()) {
      for (const std::string& text : Spellings(value))
        texts.push_back(absl::StrCat(before, text, after));
    } else if (Affords(std::ssize(DumpJson(value)) * 2)) {
      Sequence sequence = {Text(before)};
      AppendConstant(value, space_, sequence);
      sequence.push_back(Text(after));
      choices.push_back({grammar_.Concat(std::move(sequence))});
    } else {
      choices.push_back({Values(OfTypes(kArray | kObject), form)});
      return;
    }
  }
}

Rule SchemaGrammar::Values(const Shape& shape, Form form) {
  Grammar& g = grammar_;
  if (form == Form::kArguments) {
    return (shape.types & kObject) != 0 ? Object(shape, tags_ != nullptr) : g.Never();
  }
  std::vector<Sequence> choices;
  if ((shape.types & kString) != 0) {
    choices.push_back(
        form == Form::kTagged
            ? Sequence{g.Literal(tags_->before_string), String(shape, *tagged_strings_)}
            : Sequence{g.Literal("\""), String(shape, json_strings_)});
  }
  if (form == Form::kJson && shape.types != kString) choices.push_back({NonStrings(shape)});
  if (form == Form::kTagged && shape.types != kString) {
    choices.push_back(
        {g.Literal(tags_->before_json), NonStrings(shape), g.Literal(tagged_strings_->closing())});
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

Rule SchemaGrammar::String(const Shape& shape, StringRules& rules) {
  const std::optional<Rule> matching =
      shape.pattern != nullptr ? rules.Matching(*shape.pattern, shape.length) : std::nullopt;
  return matching ? *matching : rules.WithLength(shape.length);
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
    for (const auto& [name, value] : part->properties) add_name(name);
    required.insert(part->required.begin(), part->required.end());
  }
  std::ranges::for_each(required, add_name);
  for (const Schema* part : shape.parts) {
    budget_.Spend(std::ssize(names) * (1 + std::ssize(part->pattern_properties)));
  }
  if (!names.empty() && !Affords(cost)) return Object(OfTypes(kObject), is_tagged);

  // A model that was not shown the schema finds the required names only if no others are allowed.
  ObjectMembers members = {.unlisted_come_last =
                               std::ranges::none_of(shape.parts, MentionsUnlisted)};
  for (const std::string_view name : names) {
    (required.contains(name) ? members.required : members.optional)
        .push_back(ListedMember(name, budget_.is_spent() ? Conjunction() : shape.OfProperty(name),
                                is_tagged));
  }
  if (names.empty() || freedom_.has_unlisted) {
    members.unlisted = UnlistedMembers(shape, names, is_tagged);
  }
  const Punctuation marks = is_tagged ? Punctuation{g.Empty(), g.Empty(), g.Empty()}
                                      : Punctuation{Mark("{"), Mark(","), g.Literal("}")};
  if (names.empty()) return MapRule(members.unlisted, shape.property_count, marks, g);
  return ObjectRule(members, marks, freedom_.max_order_rules, g);
}

Rule SchemaGrammar::ListedMember(std::string_view name, Conjunction value, bool is_tagged) {
  const Symbol spelling = is_tagged ? Text(std::string(tags_->before_name).append(name))
                                    : grammar_.Literals(Spellings(Json(name)));
  return Member({spelling}, std::move(value), is_tagged);
}

std::vector<Rule> SchemaGrammar::UnlistedMembers(const Shape& shape,
                                                 const std::vector<std::string_view>& listed,
                                                 bool is_tagged) {
  const Rule opening = grammar_.Literal(is_tagged ? tags_->before_name : "\"");
  const auto other_name = [&]() -> Sequence {
    std::vector<std::string> spellings;
    for (const std::string_view name : listed) {
      const std::string json = DumpJson(name);
      spellings.push_back(is_tagged ? std::string(name) : json.substr(1, json.size() - 2));
    }
    return {opening, (is_tagged ? *tagged_names_ : json_names_).Except(std::move(spellings))};
  };
  std::vector<Rule> members;
  Conjunction name_schemas;
  for (const Schema* part : shape.parts) {
    if (part->property_names != nullptr) name_schemas.push_back(part->property_names);
    for (const auto& [pattern, schema] : part->pattern_properties) {
      const std::optional<Rule> name =
          !is_tagged && Affords(0) ? json_strings_.Matching(*pattern, {}) : std::nullopt;
      if (!name) return {Member(other_name(), {}, is_tagged)};
      Conjunction value = OfUnlisted(shape, part);
      value.push_back(schema);
      members.push_back(Member({opening, *name}, std::move(value), is_tagged));
    }
  }
  Conjunction value = OfUnlisted(shape, nullptr);
  if (std::ranges::count(value, 0, &Schema::types) > 0) return members;
  const bool uses_name_schemas = !name_schemas.empty() && listed.empty() && !is_tagged;
  members.push_back(
      Member(uses_name_schemas ? Sequence{RuleFor(name_schemas, Form::kName)} : other_name(),
             std::move(value), is_tagged));
  return members;
}

Rule SchemaGrammar::Member(Sequence name, Conjunction value, bool is_tagged) {
  const Rule rule = RuleFor(std::move(value), is_tagged ? Form::kTagged : Form::kJson);
  const Sequence rest = is_tagged ? Sequence{rule, grammar_.Literal(tags_->after)}
                                  : Sequence{space_, Mark(":"), rule, space_};
  name.insert(name.end(), rest.begin(), rest.end());
  return grammar_.Concat(std::move(name));
}

}  // namespace yoke
