#include "coordinator/api/openai_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_cat.h"
#include "coordinator/api/chat_fields.h"
#include "coordinator/api/json_fields.h"
#include "coordinator/api/openai_chat.h"
#include "coordinator/api/reasoning_fields.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxChoices = 128;
constexpr int kDefaultCompletionTokens = 16;  // OpenAI's, on /v1/completions only.

constexpr Unsupported kUnsupportedParameters[] = {
    {"audio"},
    {"best_of", "[1]"},
    {"function_call", R"(["none", "auto"])"},
    {"functions"},
    {"modalities", R"([["text"]])"},
    {"moderation"},
    {"verbosity", R"(["medium"])"},
    {"web_search_options"},
};
constexpr Unsupported kUnsupportedInChat[] = {
    {"add_special_tokens", "[false]"}, {"echo", "[false]"}, {"suffix"}};
constexpr Unsupported kUnsupportedInCompletions[] = {{"add_special_tokens", "[true]"},
                                                     {"reasoning_effort"},
                                                     {"tool_choice", R"(["none", "auto"])"},
                                                     {"tools"}};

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

void ReadResponseFormat(const JsonFields& fields, v1::GenerateRequest& settings) {
  const std::optional<JsonFields> format = fields.Object("response_format");
  if (!format) return;
  format->String("type") == "json_schema"
      ? ReadSchema(format->RequiredObject("json_schema"), settings)
      : ReadFormat(*format, settings);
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
  call.settings.set_suffix(fields.String("suffix").value_or(""));
  call.settings.set_echo(fields.Bool("echo").value_or(false));
  if (const auto count = fields.Integer("logprobs")) call.settings.set_logprobs(*count);
}

void ReadChat(const JsonFields& fields, OpenAiCall& call) {
  fields.Refuse(kUnsupportedInChat);
  v1::GenerateRequest& prompt = call.prompts.emplace_back();
  ReadOpenAiMessages(fields, prompt);
  call.custom_tools = ReadOpenAiTools(fields, prompt);
  ReadReasoning(fields, prompt);
  const int alternatives = fields.Integer("top_logprobs").value_or(0);
  if (fields.Bool("logprobs").value_or(false)) {
    call.settings.set_logprobs(alternatives);
  } else if (alternatives != 0) {
    fields.Fail("top_logprobs", "needs logprobs to be true");
  }
}

}  // namespace

v1::GenerateRequest OpenAiCall::Request(int prompt) const {
  v1::GenerateRequest request = prompts[prompt];
  request.MergeFrom(settings);
  return request;
}

absl::StatusOr<OpenAiCall> ParseOpenAiCall(OpenAiRoute route, std::string_view body) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  OpenAiCall call{.route = route};
  fields.Refuse(kUnsupportedParameters);
  route == OpenAiRoute::kChat ? ReadChat(fields, call) : ReadCompletion(fields, call);
  ReadSettings(fields, call.settings);
  ReadResponseFormat(fields, call.settings);
  ReadDelivery(fields, call);
  RETURN_IF_ERROR(outcome);
  return call;
}

}  // namespace yoke
