#include "coordinator/text/chat_template.h"

#include <algorithm>
#include <optional>

#include "coordinator/text/jinja/evaluator.h"
#include "coordinator/text/jinja/json.h"
#include "coordinator/text/jinja/parser.h"

namespace yoke {
namespace {

using jinja::Value;

// A long conversation may take more work than a short one, up to some seconds.
jinja::Limits LimitsFor(int64_t input_bytes) {
  jinja::Limits limits;
  limits.steps += std::min<int64_t>(32 * input_bytes, 200'000'000);
  limits.bytes += 8 * input_bytes;
  return limits;
}

absl::Status ToStatus(const std::string& what, const jinja::Error& error) {
  const std::string place = error.line > 0 ? " at line " + std::to_string(error.line) : "";
  return absl::InvalidArgumentError("the chat template " + what + place + ": " + error.what());
}

}  // namespace

struct ChatTemplate::Parsed {
  std::string source;
  jinja::Block body;
  std::optional<jinja::Block> tool_use_body;
  jinja::Entries defaults;
};

absl::StatusOr<ChatTemplate> ChatTemplate::Create(const Source& source) try {
  auto parsed = std::make_shared<Parsed>();
  parsed->source = source.text + source.tool_use_text;
  parsed->body = jinja::Parse(source.text);
  if (!source.tool_use_text.empty()) parsed->tool_use_body = jinja::Parse(source.tool_use_text);
  parsed->defaults = {{Value::String("add_generation_prompt"), Value::Boolean(true)},
                      {Value::String("tools"), Value::None()},
                      {Value::String("documents"), Value::None()}};
  for (const auto& [name, text] : source.special_tokens) {
    parsed->defaults.emplace_back(Value::String(name), Value::String(text));
  }
  return ChatTemplate(std::move(parsed));
} catch (const jinja::Error& error) {
  return ToStatus("is invalid", error);
}

absl::StatusOr<std::string> ChatTemplate::Render(const nlohmann::ordered_json& variables) const
    try {
  // The variables are in memory already, so only their depth is limited.
  jinja::Budget budget({.steps = INT64_MAX, .bytes = INT64_MAX});
  const Value given = jinja::FromJson(variables);
  budget.set_limits(LimitsFor(budget.bytes()));

  jinja::Entries entries = parsed_->defaults;
  entries.insert(entries.end(), given.entries().begin(), given.entries().end());
  const Value* tools = jinja::FindEntry(given.entries(), "tools");
  const auto& tool_use_body = parsed_->tool_use_body;
  const bool has_tools = tools != nullptr && !tools->is_none();
  return jinja::Render(has_tools && tool_use_body ? *tool_use_body : parsed_->body, entries);
} catch (const jinja::Error& error) {
  return ToStatus("failed", error);
}

bool ChatTemplate::Mentions(std::string_view text) const {
  return parsed_->source.find(text) != std::string::npos;
}

}  // namespace yoke
