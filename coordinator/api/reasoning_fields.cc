#include "coordinator/api/reasoning_fields.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

struct Wishes {
  std::optional<bool> is_on;
  std::optional<std::string> effort;
  std::optional<int> budget;
};

template <typename T>
void Prefer(std::optional<T> given, std::optional<T>& wish) {
  if (given) wish = std::move(given);
}

// As in Anthropic's {"type": "enabled", "budget_tokens": 1024} or OpenRouter's {"effort": "low"}.
void ReadObject(const JsonFields& object, Wishes& wishes) {
  if (const auto type = object.String("type")) wishes.is_on = type != "disabled";
  Prefer(object.Bool("enabled"), wishes.is_on);
  Prefer(object.String("effort"), wishes.effort);
  Prefer(object.Integer("max_tokens"), wishes.budget);
  Prefer(object.Integer("budget_tokens"), wishes.budget);
}

void ReadSwitch(const JsonFields& fields, const std::string& key, Wishes& wishes) {
  const Json* value = fields.Find(key);
  if (value == nullptr) return;
  if (value->is_object()) return ReadObject(*fields.Object(key), wishes);
  if (*value == "off" || *value == "disabled" || *value == "false") {
    wishes.is_on = false;
  } else if (*value == "on" || *value == "enabled" || *value == "true") {
    wishes.is_on = true;
  } else if (value->is_string()) {
    if (*value != "auto") wishes.effort = value->get<std::string>();
  } else {
    Prefer(fields.Bool(key), wishes.is_on);
  }
}

Wishes ReadWishes(const JsonFields& fields) {
  Wishes wishes;
  for (const char* key :
       {"think", "thinking", "reasoning", "enable_thinking", "reasoning_effort"}) {
    ReadSwitch(fields, key, wishes);
  }
  for (const char* key : {"max_thinking_tokens", "reasoning_budget", "reasoning_budget_tokens",
                          "thinking_budget", "thinking_budget_tokens", "thinking_token_budget"}) {
    Prefer(fields.Integer(key), wishes.budget);
    Prefer(AsInt32(MemberOf(MemberOf(fields.json(), "chat_template_kwargs"), key)), wishes.budget);
  }
  if (fields.Bool("disable_reasoning").value_or(false)) wishes.is_on = false;
  // Anthropic's effort does not switch the reasoning on, as the others' does.
  if (wishes.effort == "") wishes.effort.reset();
  if (wishes.effort && !wishes.is_on) wishes.is_on = true;
  if (const auto output = fields.Object("output_config")) {
    Prefer(output->String("effort"), wishes.effort);
  }
  return wishes;
}

}  // namespace

void ReadReasoning(const JsonFields& fields, v1::GenerateRequest& request,
                   std::optional<std::string> effort) {
  Wishes wishes = ReadWishes(fields);
  Prefer(std::move(effort), wishes.effort);
  if (wishes.effort == "none" || wishes.budget == 0) wishes.is_on = false;
  if (wishes.budget > 0) request.set_reasoning_budget(*wishes.budget);

  const bool given = fields.Object("chat_template_kwargs") && fields.ok();
  Json variables = given ? *fields.Find("chat_template_kwargs") : Json::object();
  if (wishes.is_on && !MemberOf(variables, "thinking").is_boolean()) {
    variables.emplace("enable_thinking", *wishes.is_on);
  }
  if (wishes.effort) variables.emplace("reasoning_effort", *wishes.effort);
  request.set_chat_template_kwargs(DumpJson(variables));
}

}  // namespace yoke
