#include "coordinator/service/constraint.h"

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "common/files/errors.h"
#include "coordinator/grammar/token_masks.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostSchemaBytes = 1 << 20;

// Keeps the parsed schemas that a ReplyShape points to.
class Schemas {
 public:
  absl::StatusOr<NamedSchema> Read(const std::string& name, const std::string& label,
                                   const std::string& text) {
    bytes_ += text.size();
    if (bytes_ > kMostSchemaBytes) {
      return Invalid("the schemas to enforce have more than %d bytes", kMostSchemaBytes);
    }
    ASSIGN_OR_RETURN(parsed_.emplace_back(), ParseJsonObject(text, label));
    return NamedSchema{name, label, &parsed_.back()};
  }

 private:
  std::deque<Json> parsed_;
  size_t bytes_ = 0;
};

bool NeedsCall(const v1::GenerateRequest& request) {
  return request.require_tool_call() || !request.required_tool().empty();
}

absl::StatusOr<std::vector<NamedSchema>> ReadTools(const v1::GenerateRequest& request,
                                                   Schemas& schemas) {
  const std::string& required = request.required_tool();
  std::vector<NamedSchema> tools;
  for (const v1::Tool& tool : request.tools()) {
    if (!required.empty() && tool.name() != required) continue;
    const std::string label = absl::StrCat("the schema of the tool ", tool.name().substr(0, 80));
    ASSIGN_OR_RETURN(
        tools.emplace_back(),
        schemas.Read(tool.name(), label,
                     tool.parameters().empty() ? R"({"properties": {}})" : tool.parameters()));
  }
  if (tools.empty() && NeedsCall(request)) {
    return ParameterError("tool_choice", "requires a call of a tool that is not on offer");
  }
  return tools;
}

}  // namespace

// The matcher enforces all that it accepts.
absl::Status ReplyConstraint::CheckAnswer(std::string_view /*text*/) const {
  return absl::OkStatus();
}

absl::Status ReplyConstraint::CheckCall(std::string_view /*name*/,
                                        std::string_view /*arguments_json*/) const {
  return absl::OkStatus();
}

struct ReplyConstraint::Parts {
  TokenMasks masks;
  ReplyGrammar grammar;
  Opening opening;
  std::optional<ReplyFormat> format;
};

std::shared_ptr<TokenConstraint> ReplyConstraint::NewSample() const {
  return parts_->masks.Constrain(parts_->grammar, parts_->opening, [&](std::string_view token) {
    return parts_->format && parts_->format->IsMarkup(token);
  });
}

struct ConstraintCompiler::State {
  TokenMasks masks;
};

ConstraintCompiler::ConstraintCompiler(const Tokenizer& tokenizer)
    : state_(std::make_shared<State>(State{TokenMasks(tokenizer)})) {}

absl::StatusOr<std::shared_ptr<const ReplyConstraint>> ConstraintCompiler::Compile(
    const v1::GenerateRequest& request, const Prompt& prompt, const TextModel& model,
    const std::function<bool()>& /*is_abandoned*/) const {
  const bool has_schema = !request.json_schema().empty();
  if (!has_schema && !NeedsCall(request) &&
      std::ranges::none_of(request.tools(), &v1::Tool::strict)) {
    return nullptr;
  }
  if (request.ignore_eos() || request.continue_last_message()) {
    return Invalid("a reply of a given form cannot ignore end tokens, or continue a message");
  }
  if (model.tokenizer.end_ids().empty()) {
    return Invalid("a reply of a given form needs an end token, but the model names none");
  }
  Schemas schemas;
  ReplyShape shape{.layout = &model.traits.dialect->layout, .needs_call = NeedsCall(request)};
  ASSIGN_OR_RETURN(shape.tools, ReadTools(request, schemas));
  NamedSchema answer;
  if (has_schema) {
    ASSIGN_OR_RETURN(answer, schemas.Read("", "the schema of the reply", request.json_schema()));
    shape.answer = &answer;
  }
  ASSIGN_OR_RETURN(ReplyGrammar grammar, MakeReplyGrammar(shape));
  return std::make_shared<const ReplyConstraint>(
      std::make_shared<ReplyConstraint::Parts>(ReplyConstraint::Parts{
          state_->masks, std::move(grammar),
          prompt.reply ? prompt.reply->opening : Opening::kAnswer, prompt.reply}));
}

}  // namespace yoke
