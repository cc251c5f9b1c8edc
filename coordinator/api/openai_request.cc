#include "coordinator/api/openai_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_cat.h"
#include "coordinator/api/chat_fields.h"
#include "coordinator/api/content.h"
#include "coordinator/api/json_fields.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxChoices = 128;
constexpr int kDefaultCompletionTokens = 16;  // OpenAI's, on /v1/completions only.

constexpr Unsupported kUnsupportedParameters[] = {
    // OpenAI's.
    {"audio"},
    {"best_of", "[1]"},
    {"function_call", R"(["none", "auto"])"},
    {"functions"},
    {"logit_bias"},
    {"modalities", R"([["text"]])"},
    {"moderation"},
    {"suffix"},
    {"verbosity"},
    {"web_search_options"},
    // vLLM's.
    {"add_generation_prompt", "[true]"},
    {"allowed_token_ids"},
    {"bad_words"},
    {"chat_template"},
    {"continue_final_message", "[false]"},
    {"guided_choice"},
    {"guided_grammar"},
    {"guided_json"},
    {"guided_regex"},
    {"include_stop_str_in_output", "[false]"},
    {"min_tokens", "[0]"},
    {"prompt_logprobs"},
    {"skip_special_tokens", "[true]"},
    {"stop_token_ids"},
    {"structured_outputs"},
    {"truncate_prompt_tokens"},
    {"use_beam_search", "[false]"},
    // llama.cpp's.
    {"dry_multiplier", "[0]"},
    {"dynatemp_range", "[0]"},
    {"grammar"},
    {"json_schema"},
    {"mirostat", "[0]"},
    {"n_predict", "[-1]"},
    {"repeat_penalty", "[1]"},
    {"typical_p", "[1]"},
    {"xtc_probability", "[0]"},
};
constexpr Unsupported kUnsupportedInChat[] = {{"echo", "[false]"}};
constexpr Unsupported kUnsupportedInCompletions[] = {
    {"reasoning_effort"}, {"tool_choice", R"(["none", "auto"])"}, {"tools"}};
constexpr Unsupported kUnsupportedInMessages[] = {{"audio"}, {"function_call"}};

v1::GenerateRequest ReadOnePrompt(const JsonFields& fields, const std::string& name,
                                  const Json& value) {
  v1::GenerateRequest prompt;
  if (value.is_string()) {
    prompt.set_text(value.get<std::string>());
  } else if (!value.is_array() || value.empty()) {
    fields.FailType(name, value, "text or an array of token ids");
  } else {
    for (size_t i = 0; i < value.size() && fields.ok(); ++i) {
      const std::optional<int32_t> id = AsInt32(value[i]);
      id ? prompt.add_token_ids(*id) : fields.FailType(Element(name, i), value[i], "a token id");
    }
  }
  return prompt;
}

void ReadPrompts(const JsonFields& fields, OpenAiCall& call) {
  const Json* prompt = fields.Find("prompt");
  if (prompt == nullptr) return fields.Fail("prompt", "is required");
  if (!prompt->is_array() || prompt->empty() || prompt->front().is_number()) {
    return call.prompts.push_back(ReadOnePrompt(fields, "prompt", *prompt));
  }
  if (prompt->size() > kMaxChoices) {
    return fields.Fail("prompt", absl::StrCat("is a batch of ", prompt->size(),
                                              ", but the limit is ", kMaxChoices));
  }
  for (size_t i = 0; i < prompt->size(); ++i) {
    call.prompts.push_back(ReadOnePrompt(fields, Element("prompt", i), (*prompt)[i]));
  }
}

// A tool, or a call of one.
JsonFields FunctionOf(const JsonFields& fields) {
  if (const auto type = fields.String("type"); type && type != "function") {
    fields.FailValue("type", *type);
  }
  return fields.RequiredObject("function");
}

void ReadToolCall(const JsonFields& given, v1::ToolCall& call) {
  const JsonFields function = FunctionOf(given);
  call.set_id(given.String("id").value_or(""));
  call.set_name(function.RequiredString("name"));
  const Json* arguments = function.Find("arguments");
  if (arguments == nullptr) return;
  call.set_arguments(arguments->is_string() ? arguments->get<std::string>() : DumpJson(*arguments));
}

void ReadMessage(const JsonFields& given, v1::Message& message) {
  given.Refuse(kUnsupportedInMessages);
  message.set_role(given.RequiredString("role"));
  message.set_name(given.String("name").value_or(""));
  if (given.Find("content") == nullptr && message.role() != "assistant") {
    given.Fail("content", "is required");
  }
  ReadContent(given, message);
  // Servers disagree on the name.
  for (const char* key : {"reasoning", "reasoning_content"}) {
    if (const auto text = given.String(key); text && !text->empty()) message.set_reasoning(*text);
  }
  for (const JsonFields& call : given.Objects("tool_calls")) {
    ReadToolCall(call, *message.add_tool_calls());
  }
  message.set_tool_call_id(given.String("tool_call_id").value_or(""));
}

void ReadTools(const JsonFields& fields, v1::GenerateRequest& prompt) {
  for (const JsonFields& tool : fields.Objects("tools")) {
    ReadTool(FunctionOf(tool), "parameters", *prompt.add_tools());
  }
  if (const Json* choice = fields.Find("tool_choice"); choice != nullptr && choice->is_string()) {
    ChooseTools(fields, choice->get<std::string>(), prompt);
  } else if (const auto named = fields.Object("tool_choice")) {
    RequireTool(FunctionOf(*named), prompt);
  }
  // OpenAI calls a named tool exactly once.
  prompt.set_single_tool_call(!fields.Bool("parallel_tool_calls").value_or(true) ||
                              !prompt.required_tool().empty());
}

void ReadResponseFormat(const JsonFields& fields, v1::GenerateRequest& settings) {
  const std::optional<JsonFields> format = fields.Object("response_format");
  if (!format) return;
  const std::string type = format->RequiredString("type");
  if (type == "json_schema") return ReadSchema(format->RequiredObject("json_schema"), settings);
  // llama.cpp's clients put a schema here.
  if (type == "json_object" && format->Find("schema") != nullptr)
    return ReadSchema(*format, settings);
  if (type == "json_object") return settings.set_json_schema(R"({"type": "object"})");
  if (type != "text") format->FailValue("type", type);
}

void ReadThinking(const JsonFields& fields, v1::GenerateRequest& prompt) {
  Json variables = Json::object();
  if (const auto effort = fields.String("reasoning_effort"); effort && !effort->empty()) {
    variables["enable_thinking"] = effort != "none";
    variables["reasoning_effort"] = *effort;
  }
  ReadTemplateVariables(fields, variables, prompt);
}

void ReadEnding(const JsonFields& fields, v1::GenerateRequest& settings) {
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto count = fields.Integer(name)) settings.set_max_tokens(*count);
  }
  settings.set_ignore_eos(fields.Bool("ignore_eos").value_or(false));
  ReadStops(fields, "stop", settings);
}

void ReadDelivery(const JsonFields& fields, OpenAiCall& call) {
  call.stream = fields.Bool("stream").value_or(false);
  call.return_token_ids = fields.Bool("return_token_ids").value_or(false);
  if (const auto options = fields.Object("stream_options")) {
    call.include_usage = options->Bool("include_usage").value_or(false);
  }
  call.samples = fields.Integer("n").value_or(1);
  const int most = kMaxChoices / std::max(1, static_cast<int>(call.prompts.size()));
  if (call.samples < 1 || call.samples > most) {
    fields.Fail("n", absl::StrCat("must be from 1 to ", most, ", but is ", call.samples));
  }
}

void ReadCompletion(const JsonFields& fields, OpenAiCall& call) {
  fields.Refuse(kUnsupportedInCompletions);
  ReadPrompts(fields, call);
  call.settings.set_max_tokens(kDefaultCompletionTokens);
  call.settings.set_echo(fields.Bool("echo").value_or(false));
  if (const auto count = fields.Integer("logprobs")) call.settings.set_logprobs(*count);
}

void ReadChat(const JsonFields& fields, OpenAiCall& call) {
  fields.Refuse(kUnsupportedInChat);
  v1::GenerateRequest& prompt = call.prompts.emplace_back();
  for (const JsonFields& message : fields.RequiredObjects("messages")) {
    ReadMessage(message, *prompt.add_messages());
  }
  ReadTools(fields, prompt);
  ReadThinking(fields, prompt);
  const int alternatives = fields.Integer("top_logprobs").value_or(0);
  if (fields.Bool("logprobs").value_or(false)) {
    call.settings.set_logprobs(alternatives);
  } else if (alternatives != 0) {
    fields.Fail("top_logprobs", "needs logprobs to be true");
  }
}

}  // namespace

v1::GenerateRequest OpenAiCall::Request(int choice) const {
  v1::GenerateRequest request = prompts[choice / samples];
  request.MergeFrom(settings);
  if (request.sampling().has_seed()) {
    request.mutable_sampling()->set_seed(request.sampling().seed() + choice % samples);
  }
  return request;
}

absl::StatusOr<OpenAiCall> ParseOpenAiCall(OpenAiRoute route, std::string_view body) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  OpenAiCall call{.route = route};
  fields.Refuse(kUnsupportedParameters);
  route == OpenAiRoute::kChat ? ReadChat(fields, call) : ReadCompletion(fields, call);
  ReadSampling(fields, *call.settings.mutable_sampling());
  ReadResponseFormat(fields, call.settings);
  ReadEnding(fields, call.settings);
  ReadDelivery(fields, call);
  RETURN_IF_ERROR(outcome);
  return call;
}

}  // namespace yoke
