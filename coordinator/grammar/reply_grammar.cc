#include "coordinator/grammar/reply_grammar.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "common/files/errors.h"
#include "coordinator/grammar/schema_grammar.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

// The first that fits the limit on cost is used.
constexpr ObjectFreedom kFreedoms[] = {
    {1024, true}, {128, true}, {128, false}, {16, false}, {1, false}};

// Each byte of an opener costs a pass over the vocabulary.
constexpr size_t kMaxOpenerBytes = 1024;
constexpr char kFence[] = "```";

std::string NameAsWritten(const std::string& name, const CallLayout& layout) {
  return layout.quotes_name ? DumpJson(name) : ToValidUtf8(name);
}

// What would be read as the start of a call.
std::vector<std::string> Openers(const ReplyShape& shape) {
  const CallLayout& layout = *shape.layout;
  std::vector<std::string> openers;
  // A call without tags is like any other JSON until it names a tool.
  if (layout.close.empty()) {
    const std::string start = std::string(layout.open).append(layout.before_name);
    for (const std::string& name : shape.ruled_out)
      openers.push_back(start + NameAsWritten(name, layout));
    for (const CallableTool& tool : shape.tools)
      openers.push_back(start + NameAsWritten(tool.name, layout));
  }
  if (openers.empty() || absl::StrJoin(openers, "").size() > kMaxOpenerBytes) {
    openers = {std::string(layout.open)};
  }
  for (const std::string_view opener : layout.other_openers) {
    if (!opener.empty()) openers.emplace_back(opener);
  }
  return openers;
}

// Compiling takes up to about 0.7 KiB for each unit, and shares the memory with the parsed schemas.
GrammarCost MaxCost(const ReplyShape& shape) {
  constexpr GrammarCost kMost = 80'000, kLeast = 20'000;
  size_t schema_bytes = shape.answer != nullptr ? shape.answer->size_bytes() : 0;
  for (const CallableTool& tool : shape.tools) {
    if (tool.schema != nullptr) schema_bytes += tool.schema->size_bytes();
  }
  return std::max(kMost - static_cast<GrammarCost>(schema_bytes / 700), kLeast);
}

class ReplyRules {
 public:
  ReplyRules(const ReplyShape& shape, ObjectFreedom freedom)
      : shape_(shape),
        schemas_(grammar_,
                 shape.layout != nullptr && shape.layout->tags ? &*shape.layout->tags : nullptr,
                 freedom, MaxCost(shape)),
        answer_(shape.answer != nullptr && !shape.needs_call
                    ? schemas_.JsonValue(shape.answer->root())
                    : grammar_.Never()) {
    for (const CallableTool& tool : shape.tools) {
      arguments_.push_back(
          schemas_.Arguments(tool.schema != nullptr ? &tool.schema->root() : nullptr));
    }
    any_arguments_ = schemas_.Arguments(nullptr);
    has_fitted_ = schemas_.Finish();
  }

  bool has_fitted() const { return has_fitted_; }

  absl::StatusOr<std::string> ToEbnf() {
    Grammar& g = grammar_;
    RETURN_IF_ERROR(CheckSatisfiable());
    const Rule margin = g.Literals({"", " ", "\n", "\n\n"});
    const Rule lead = shape_.follows_reasoning ? margin : g.Empty();
    if (shape_.needs_call) return g.ToEbnf(g.Concat({lead, Calls()}));
    if (shape_.answer == nullptr) return g.ToEbnf(TextWithCalls());
    const Rule json = shape_.answer->root().constants ? g.Concat({lead, answer_})
                                                      : g.Concat({margin, answer_, margin});
    const std::string_view header = shape_.layout != nullptr ? shape_.layout->before_answer : "";
    return g.ToEbnf(g.Either({{g.Literal(header), json}, {lead, Calls()}}));
  }

 private:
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

  // In a code fence, or straight after a backtick, an opener is only quoted.
  Rule TextWithCalls() {
    Grammar& g = grammar_;
    std::vector<std::string> excluded = Openers(shape_);
    const Rule quoted = g.Concat({Text("`"), g.Literals(excluded)});
    excluded.emplace_back(kFence);
    const Rule text = g.TextWithout(excluded);
    const Rule code = g.Concat({Text(kFence), g.TextWithout({kFence})});
    const Rule interruption = g.Either({{Calls()}, {quoted}, {code, Text(kFence)}});
    return g.Concat({text, g.Repeat(g.Concat({interruption, text}), {}), g.Repeat(code, {0, 1})});
  }

  Rule Calls() {
    Grammar& g = grammar_;
    if (shape_.tools.empty()) return g.Never();
    const CallLayout& layout = *shape_.layout;
    std::vector<Sequence> tools;
    tools.reserve(arguments_.size());
    for (size_t i = 0; i < arguments_.size(); ++i) {
      tools.push_back({Text(NameAsWritten(shape_.tools[i].name, layout)),
                       g.Literal(layout.after_name), arguments_[i]});
    }
    const Rule call = g.Concat(
        {Text(layout.before_name), g.Either(std::move(tools)), Text(layout.after_arguments)});
    const Rule more = g.Repeat(g.Concat({Text(layout.between), call}), {});
    return g.Concat({Text(layout.open), call, more, Text(layout.close)});
  }

  const ReplyShape& shape_;
  Grammar grammar_;
  SchemaGrammar schemas_;
  const Rule answer_;
  std::vector<Rule> arguments_;  // By tool.
  Rule any_arguments_ = {};
  bool has_fitted_ = false;
};

}  // namespace

absl::StatusOr<std::string> MakeReplyGrammar(const ReplyShape& shape) {
  for (const ObjectFreedom* freedom = kFreedoms;; ++freedom) {
    ReplyRules rules(shape, *freedom);
    if (rules.has_fitted() || freedom + 1 == std::end(kFreedoms)) return rules.ToEbnf();
  }
}

}  // namespace yoke
