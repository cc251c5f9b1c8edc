#include "coordinator/grammar/reply_grammar.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "coordinator/grammar/schema.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using State = Grammar::State;
constexpr State kReturn = Grammar::kReturn;

absl::Status Labelled(const NamedSchema& schema, const absl::Status& failure) {
  return absl::InvalidArgumentError(absl::StrCat(schema.label, " ", failure.message()));
}

// What follows `layout.open`.
absl::StatusOr<State> Calls(const std::vector<NamedSchema>& tools, const CallLayout& layout,
                            Grammar& g, JsonSyntax& syntax) {
  const State call = g.Declare();
  const State after =
      g.Text(layout.after_arguments,
             g.Either({g.Text(layout.between, call), g.Text(layout.close, kReturn)}));
  std::vector<State> choices;
  for (const NamedSchema& tool : tools) {
    const absl::StatusOr<State> arguments =
        SchemaGrammar(*tool.schema, g, syntax)
            .Arguments(layout.tags ? &*layout.tags : nullptr, after);
    if (!arguments.ok()) return Labelled(tool, arguments.status());
    choices.push_back(g.Text(layout.tags ? tool.name : DumpJson(tool.name),
                             g.Text(layout.after_name, *arguments)));
  }
  g.Define(call, g.Text(layout.before_name, g.Either(choices)));
  return call;
}

}  // namespace

absl::StatusOr<ReplyGrammar> MakeReplyGrammar(const ReplyShape& shape) {
  ReplyGrammar reply;
  Grammar& g = reply.grammar;
  JsonSyntax syntax(g);
  std::vector<State> choices;
  if (shape.answer != nullptr && !shape.needs_call) {
    const absl::StatusOr<State> json =
        SchemaGrammar(*shape.answer->schema, g, syntax).JsonValue(kReturn);
    if (!json.ok()) return Labelled(*shape.answer, json.status());
    choices.push_back(*json);
  }
  if (!shape.tools.empty()) {
    const CallLayout& layout = *shape.layout;
    ASSIGN_OR_RETURN(const State calls, Calls(shape.tools, layout, g, syntax));
    const bool has_prose = shape.answer == nullptr && !shape.needs_call;
    choices.push_back(has_prose ? g.Until(layout.open, calls, kReturn)
                                : g.Text(layout.open, calls));
  }
  reply.answer = g.Either(choices);
  reply.reasoning = g.Until("</think>", g.AnyOf({"", "\n", "\n\n"}, reply.answer));
  if (g.is_too_large()) return absl::InvalidArgumentError("the schemas are too large");
  return reply;
}

}  // namespace yoke
