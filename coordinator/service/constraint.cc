#include "coordinator/service/constraint.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/files/errors.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

constexpr size_t kMaxSchemaBytes = 1 << 20;
constexpr size_t kMaxToolNameBytes = 32 << 10;
constexpr char kNoArguments[] = R"({"additionalProperties": false})";

bool NeedsCall(const v1::GenerateRequest& request) {
  return request.require_tool_call() || !request.required_tool().empty();
}

std::vector<const v1::Tool*> CallableTools(const v1::GenerateRequest& request) {
  const std::set<std::string_view> allowed(request.allowed_tools().begin(),
                                           request.allowed_tools().end());
  const std::string& required = request.required_tool();
  std::vector<const v1::Tool*> tools;
  for (const v1::Tool& tool : request.tools()) {
    if (!request.forbid_tool_calls() && (required.empty() || tool.name() == required) &&
        (allowed.empty() || allowed.contains(tool.name()))) {
      tools.push_back(&tool);
    }
  }
  return tools;
}

// A tool that is not strict is steered by its schema only where a call is required, and only while
// the limit leaves room for it.
absl::StatusOr<std::vector<ReplyForm::Tool>> ToolForms(const v1::GenerateRequest& request,
                                                       const std::vector<const v1::Tool*>& tools) {
  size_t schema_bytes = request.json_schema().size();
  size_t name_bytes = 0;
  for (const v1::Tool* tool : tools) {
    if (tool->strict()) schema_bytes += tool->parameters().size();
    name_bytes += tool->name().size();
  }
  if (schema_bytes > kMaxSchemaBytes) {
    return Invalid("the schemas to enforce have more than %d bytes", kMaxSchemaBytes);
  }
  if (name_bytes > kMaxToolNameBytes) {
    return Invalid("the names of the tools to choose from have more than %d bytes",
                   kMaxToolNameBytes);
  }
  std::vector<ReplyForm::Tool> forms;
  for (const v1::Tool* tool : tools) {
    const std::string& schema = tool->parameters();
    ReplyForm::Tool& form = forms.emplace_back(ReplyForm::Tool{tool->name(), "", tool->strict()});
    if (!tool->strict()) {
      if (!NeedsCall(request) || schema_bytes + schema.size() > kMaxSchemaBytes) continue;
      schema_bytes += schema.size();
    }
    form.schema = schema.empty() ? kNoArguments : schema;
  }
  return forms;
}

// Whether the first few properties that the schema requires at its root are named in `text`.
bool ShowsNames(const std::string& schema, const std::string& text) {
  constexpr size_t kMaxNames = 8;
  constexpr size_t kMaxBytes = 128 << 10;  // Every request reads it, even if its grammar is cached.
  if (schema.empty() || schema.size() > kMaxBytes) return false;
  const auto root = ParseJsonValue(schema, "the schema");
  if (!root.ok()) return false;
  const nlohmann::ordered_json& required = MemberOf(*root, "required");
  if (!required.is_array() || required.empty()) return false;
  for (size_t i = 0; i < std::min(required.size(), kMaxNames); ++i) {
    const std::string* name = required[i].get_ptr<const std::string*>();
    if (name == nullptr || text.find(*name) == std::string::npos) return false;
  }
  return true;
}

MaskOptions ReasoningOf(const Prompt& prompt) {
  if (!prompt.reply) return {};
  const Opening opening = prompt.reply->opening;
  const ReasoningMarkers& markers = prompt.reply->dialect->reasoning;
  return {.starts_in_reasoning = opening == Opening::kInReasoning,
          .reasoning_open = std::string(opening == Opening::kMayReason ? markers.open : ""),
          .reasoning_close = std::string(markers.close)};
}

}  // namespace

struct ReplyConstraint::Parts {
  std::shared_ptr<const CompiledForm> form;
  MaskOptions options;
};

std::shared_ptr<TokenConstraint> ReplyConstraint::NewSample() const {
  return parts_->form->masks.NewSample(parts_->options);
}

absl::Status ReplyConstraint::CheckAnswer(std::string_view text) const {
  return parts_->form->CheckAnswer(text);
}

absl::Status ReplyConstraint::CheckCall(std::string_view name,
                                        std::string_view arguments_json) const {
  return parts_->form->CheckCall(name, arguments_json);
}

absl::StatusOr<std::shared_ptr<const ReplyConstraint>> ConstraintCompiler::Compile(
    const v1::GenerateRequest& request, const Prompt& prompt, const TextModel& model,
    const std::function<bool()>& is_abandoned) const {
  const std::vector<const v1::Tool*> tools = CallableTools(request);
  if (tools.empty() && NeedsCall(request)) {
    return ParameterError("tool_choice", "requires a call of a tool that is not on offer");
  }
  const bool has_form = !request.json_schema().empty() || NeedsCall(request) ||
                        std::ranges::any_of(tools, &v1::Tool::strict);
  if (!has_form && std::ssize(tools) == request.tools_size()) return nullptr;
  if (has_form && (request.ignore_eos() || request.continue_last_message())) {
    return Invalid("a reply of a given form cannot ignore end tokens, or continue a message");
  }
  if (has_form && model.tokenizer.end_ids().empty()) {
    return Invalid("a reply of a given form needs an end token, but the model names none");
  }
  MaskOptions options = ReasoningOf(prompt);
  // The text of a reply leaves control tokens out, so they would not be the JSON that was matched.
  const CallLayout& layout = model.traits.dialect->layout;
  const bool has_headers = prompt.reply && !layout.before_answer.empty();
  options.spells_control_tokens = !tools.empty() || request.json_schema().empty() || has_headers;
  options.has_prose = request.json_schema().empty() && !NeedsCall(request);
  if (prompt.reply) options.prefix = prompt.reply->prefix;
  ReplyForm form = {
      .answer_schema = request.json_schema(),
      .layout = request.tools().empty() && !has_headers ? nullptr : &layout,
      .needs_call = NeedsCall(request),
      .follows_reasoning = options.starts_in_reasoning || !options.reasoning_open.empty()};
  ASSIGN_OR_RETURN(form.tools, ToolForms(request, tools));
  form.shows_answer_names = ShowsNames(request.json_schema(), prompt.text);
  for (const v1::Tool& tool : request.tools()) {
    if (std::ranges::count(tools, &tool) == 0) form.ruled_out.push_back(tool.name());
  }
  ASSIGN_OR_RETURN(std::shared_ptr<const CompiledForm> compiled,
                   compiler_.Compile(form, is_abandoned));
  return std::make_shared<const ReplyConstraint>(std::make_shared<ReplyConstraint::Parts>(
      ReplyConstraint::Parts{std::move(compiled), std::move(options)}));
}

}  // namespace yoke
