#include "coordinator/grammar/reply_grammar.h"

#include <nlohmann/json.hpp>

#include "common/files/errors.h"
#include "coordinator/chat/cursor.h"
#include "coordinator/grammar/pattern_regex.h"
#include "coordinator/grammar/schema_grammar.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

// The first that fits the limit on cost is used.
constexpr ObjectFreedom kFreedoms[] = {
    {1024, true}, {128, true}, {128, false}, {16, false}, {1, false}};

// To match every name but some takes a rule for each of their bytes.
constexpr size_t kMaxExceptedBytes = 4096;

bool HasBareJsonCalls(const CallLayout& layout) {
  return layout.has_json_members && layout.close.empty();
}

// What would be read as the start of a call.
std::vector<std::string> Openers(const CallLayout& layout) {
  std::vector<std::string> openers;
  if (!HasBareJsonCalls(layout)) openers.emplace_back(layout.open);
  for (const std::string_view opener : layout.other_openers) {
    if (!opener.empty()) openers.emplace_back(opener);
  }
  return openers;
}

// Compiling takes up to about 1 KiB for each unit, and shares the memory with the parsed schemas.
GrammarCost MaxCost(const ReplyShape& shape) {
  constexpr GrammarCost kMost = 55'000, kLeast = 16'000;
  size_t schema_bytes = shape.answer != nullptr ? shape.answer->size_bytes() : 0;
  for (const CallableTool& tool : shape.tools) {
    if (tool.schema != nullptr) schema_bytes += tool.schema->size_bytes();
  }
  return std::max(kMost - static_cast<GrammarCost>(schema_bytes / 400), kLeast);
}

class ReplyRules {
 public:
  ReplyRules(const ReplyShape& shape, ObjectFreedom freedom)
      : shape_(shape),
        schemas_(grammar_,
                 shape.layout != nullptr && shape.layout->tags ? &*shape.layout->tags : nullptr,
                 freedom, shape.answer == nullptr || shape.shows_answer_names, MaxCost(shape)),
        answer_(shape.answer != nullptr && !shape.needs_call
                    ? schemas_.JsonValue(shape.answer->root())
                    : grammar_.Never()) {
    if (shape.layout != nullptr && !shape.layout->string_quote.empty()) {
      unlike_json_.emplace(grammar_, nullptr, freedom, true, MaxCost(shape),
                           shape.layout->string_quote);
    }
    SchemaGrammar& calls = unlike_json_ ? *unlike_json_ : schemas_;
    for (const CallableTool& tool : shape.tools) {
      arguments_.push_back(
          calls.Arguments(tool.schema != nullptr ? &tool.schema->root() : nullptr));
    }
    any_arguments_ = calls.Arguments(nullptr);
    has_fitted_ = schemas_.Finish();
    has_fitted_ = calls.Finish() && has_fitted_;
  }

  bool has_fitted() const { return has_fitted_; }

  absl::StatusOr<ReplyGrammar> Finish() {
    RETURN_IF_ERROR(CheckSatisfiable());
    // The bare text of a tagged argument would be taken for JSON.
    const bool has_tags = !shape_.tools.empty() && (shape_.layout->tags || unlike_json_);
    return ReplyGrammar{ToEbnf(), has_tags ? std::vector<std::string>() : schemas_.KeysToTrack()};
  }

 private:
  std::string ToEbnf() {
    Grammar& g = grammar_;
    const Rule margin = g.Literals({"", " ", "\n", "\n\n"});
    const Rule lead = shape_.follows_reasoning ? margin : g.Empty();
    if (shape_.needs_call) return g.ToEbnf(g.Concat({lead, Calls()}));
    if (shape_.answer == nullptr) return g.ToEbnf(TextWithCalls());
    const Rule json = shape_.answer->root().constants ? g.Concat({lead, answer_})
                                                      : g.Concat({margin, answer_, margin});
    const std::string_view header = shape_.layout != nullptr ? shape_.layout->before_answer : "";
    return g.ToEbnf(g.Either({{g.Literal(header), json}, {lead, Calls()}}));
  }

  absl::Status CheckSatisfiable() {
    const std::vector<bool> productive = grammar_.FindProductive();
    const auto is_empty = [&](Rule rule) { return !productive[static_cast<size_t>(rule)]; };
    if (shape_.answer != nullptr && !shape_.needs_call && is_empty(answer_)) {
      return Invalid("%s allows no value", shape_.answer->label());
    }
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!is_empty(arguments_[i])) continue;
      const CallableTool& tool = shape_.tools[i];
      if (tool.is_strict) return Invalid("%s allows no value", tool.schema->label());
      arguments_[i] = any_arguments_;
    }
    return absl::OkStatus();
  }

  // Markdown's code is not here, since the masks follow it with the parser's own reader.
  Rule TextWithCalls() {
    Grammar& g = grammar_;
    const CallLayout& layout = *shape_.layout;
    const std::vector<std::string> openers = Openers(layout);
    std::vector<Sequence> interruptions = {{Calls()}};
    if (HasBareJsonCalls(layout)) interruptions.push_back({g.Literals(openers), NameOfNoTool()});
    if (!layout.close.empty()) interruptions.push_back({Mention(openers)});
    if (layout.tags && openers.size() > 1) {
      // Models leave the outer tags out.
      interruptions.push_back({Call(WithoutFirstSpaces(layout.before_name))});
    }
    const Rule text = g.TextWithout(openers);
    return g.Concat({text, g.Repeat(g.Concat({g.Either(std::move(interruptions)), text}), {})});
  }

  // A call without tags is like any other JSON until it names a tool.
  Rule NameOfNoTool() {
    Grammar& g = grammar_;
    std::vector<std::string> names;
    size_t bytes = 0;
    const auto add = [&](const std::string& name) {
      bytes += names.emplace_back(EscapedName(name)).size();
    };
    std::ranges::for_each(shape_.ruled_out, add);
    std::ranges::for_each(shape_.tools, add, &CallableTool::name);
    if (bytes > kMaxExceptedBytes) names.clear();
    // A brace before the closing quote could open a call that the text after it would not see.
    const CharacterSet characters = UnescapedJsonCharacters();
    const Rule special = g.Either({{JsonEscape(g)}, {Text("{"), OneOf(characters)}});
    return NameRules(g, characters.Minus(CharacterSet::Of(U"{")), special, "\"").Except(names);
  }

  // An opening tag that a sentence goes on from. Where nothing may be called, the sentence must
  // also lead up to it, or a model that wants to call would be left with a stray tag.
  Rule Mention(const std::vector<std::string>& openers) {
    Grammar& g = grammar_;
    const Rule lead = g.Matching({R"([a-z,] |["'(*])", 200});
    const Rule name = g.Matching({"([A-Za-z_]*>)?", 250});
    const Rule sequel = g.Matching({R"( [A-Za-z(]|[.,:;!"')*])", 450});
    return g.Either({{lead, g.Literals(openers), name, sequel},
                     {shape_.tools.empty() ? g.Never() : g.Literal(openers[0]), sequel}});
  }

  Rule Calls() {
    Grammar& g = grammar_;
    if (shape_.tools.empty()) return g.Never();
    const CallLayout& layout = *shape_.layout;
    const Rule call = Call(layout.before_name);
    const Rule more = g.Repeat(g.Concat({schemas_.Spaced(layout.between), call}), {});
    // Models leave the last tag out where the call has ended without it.
    const Rule close = g.Either({{schemas_.Spaced(layout.close)},
                                 {layout.after_arguments.empty() ? g.Never() : g.Empty()}});
    return g.Concat({Text(layout.open), call, more, close});
  }

  Rule Call(std::string_view before_name) {
    Grammar& g = grammar_;
    const CallLayout& layout = *shape_.layout;
    const Rule after_name = schemas_.Spaced(layout.after_name);
    std::vector<Sequence> tools;
    for (size_t i = 0; i < arguments_.size() && !layout.has_json_members; ++i) {
      tools.push_back({Text(ToValidUtf8(shape_.tools[i].name)), after_name, arguments_[i]});
    }
    return g.Concat({schemas_.Spaced(before_name),
                     layout.has_json_members ? JsonMembers() : g.Either(std::move(tools)),
                     schemas_.Spaced(layout.after_arguments)});
  }

  Rule JsonMembers() {
    Grammar& g = grammar_;
    const Rule comma = schemas_.Spaced("\n,\n");
    const Rule type = g.Repeat(schemas_.Spaced("\"type\"\n:\n\"function\"\n,\n"), {0, 1});
    const Rule name_key = schemas_.Spaced("\"name\"\n:\n");
    const Rule arguments_key =
        g.Concat({g.Literals({"\"arguments\"", "\"parameters\""}), schemas_.Spaced("\n:\n")});
    std::vector<Sequence> name_first, name_last;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const Rule name = g.Literal(DumpJson(shape_.tools[i].name));
      name_first.push_back({name, comma, arguments_key, arguments_[i]});
      name_last.push_back({arguments_[i], comma, name_key, name});
    }
    return g.Either({{type, name_key, g.Either(std::move(name_first))},
                     {type, arguments_key, g.Either(std::move(name_last))}});
  }

  const ReplyShape& shape_;
  Grammar grammar_;
  SchemaGrammar schemas_;
  std::optional<SchemaGrammar> unlike_json_;  // For arguments with bare keys.
  const Rule answer_;
  std::vector<Rule> arguments_;  // By tool.
  Rule any_arguments_ = {};
  bool has_fitted_ = false;
};

}  // namespace

absl::StatusOr<ReplyGrammar> MakeReplyGrammar(const ReplyShape& shape) {
  for (const ObjectFreedom* freedom = kFreedoms;; ++freedom) {
    ReplyRules rules(shape, *freedom);
    if (rules.has_fitted() || freedom + 1 == std::end(kFreedoms)) return rules.Finish();
  }
}

}  // namespace yoke
