#include "coordinator/api/openai_request.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "coordinator/api/json_fields.h"
#include "coordinator/service/client_json.h"

namespace yoke {
namespace {

using Json = nlohmann::json;

constexpr int kMaxChoices = 128;
constexpr int kDefaultCompletionTokens = 16;  // OpenAI's, on /v1/completions only.

struct Unsupported {
  const char* name;
  // A JSON array of the values that change nothing. An empty value never does.
  const char* harmless = "[]";
};

constexpr Unsupported kUnsupportedParameters[] = {
    // OpenAI's.
    {"audio"},
    {"best_of", "[1]"},
    {"function_call", R"(["none", "auto"])"},
    {"functions"},
    {"logit_bias"},
    {"modalities", R"([["text"]])"},
    {"reasoning_effort"},
    {"response_format", R"([{"type": "text"}])"},
    {"suffix"},
    {"tool_choice", R"(["none", "auto"])"},
    {"tools"},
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
constexpr Unsupported kUnsupportedInMessages[] = {
    {"audio"}, {"function_call"}, {"reasoning_content"}, {"tool_call_id"}, {"tool_calls"}};

void Refuse(const JsonFields& fields, std::span<const Unsupported> parameters) {
  for (const Unsupported& parameter : parameters) {
    const Json* value = fields.Find(parameter.name);
    if (value == nullptr || value->empty() || *value == "") continue;
    const Json harmless = Json::parse(parameter.harmless);
    if (std::find(harmless.begin(), harmless.end(), *value) == harmless.end()) {
      fields.Fail(parameter.name, "is not supported");
    }
  }
}

std::string Element(const std::string& name, size_t index) {
  return absl::StrCat(name, "[", index, "]");
}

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

// Text parts are joined with line breaks.
std::string ReadContent(const JsonFields& message) {
  const Json* content = message.Find("content");
  if (content == nullptr) {
    if (message.String("role") != "assistant") message.Fail("content", "is required");
    return "";
  }
  if (content->is_string()) return content->get<std::string>();
  if (!content->is_array()) message.FailType("content", *content, "a string or an array of parts");
  std::string text;
  for (size_t i = 0; i < content->size() && message.ok(); ++i) {
    const JsonFields part = message.Nested(Element("content", i), (*content)[i]);
    if (const std::string type = part.String("type").value_or(""); type != "text") {
      part.Fail("type",
                absl::StrCat("is \"", type.substr(0, 32), "\", but only text is supported"));
    }
    if (part.Find("text") == nullptr) part.Fail("text", "is required");
    absl::StrAppend(&text, i > 0 ? "\n" : "", part.String("text").value_or(""));
  }
  return text;
}

void ReadMessages(const JsonFields& fields, v1::GenerateRequest& prompt) {
  const Json* messages = fields.Find("messages");
  if (messages == nullptr) return fields.Fail("messages", "is required");
  if (!messages->is_array() || messages->empty()) {
    return fields.FailType("messages", *messages, "an array of at least one message");
  }
  for (size_t i = 0; i < messages->size() && fields.ok(); ++i) {
    const JsonFields given = fields.Nested(Element("messages", i), (*messages)[i]);
    Refuse(given, kUnsupportedInMessages);
    v1::Message& message = *prompt.add_messages();
    message.set_role(given.String("role").value_or(""));
    if (message.role().empty()) given.Fail("role", "is required");
    message.set_name(given.String("name").value_or(""));
    message.set_content(ReadContent(given));
  }
  if (const Json* kwargs = fields.Find("chat_template_kwargs")) {
    if (!kwargs->is_object()) fields.FailType("chat_template_kwargs", *kwargs, "an object");
    prompt.set_chat_template_kwargs(kwargs->dump());
  }
}

void ReadSampling(const JsonFields& fields, v1::Sampling& sampling) {
  if (const auto value = fields.Number("temperature")) sampling.set_temperature(*value);
  // Clients of other servers turn top_k off with -1.
  if (const auto value = fields.Integer("top_k")) sampling.set_top_k(*value == -1 ? 0 : *value);
  if (const auto value = fields.Number("top_p")) sampling.set_top_p(*value);
  if (const auto value = fields.Number("min_p")) sampling.set_min_p(*value);
  if (const auto value = fields.Number("repetition_penalty")) {
    sampling.set_repetition_penalty(*value);
  }
  if (const auto value = fields.Number("presence_penalty")) sampling.set_presence_penalty(*value);
  if (const auto value = fields.Number("frequency_penalty")) sampling.set_frequency_penalty(*value);
  if (const auto value = fields.Bits("seed")) sampling.set_seed(*value);
}

void ReadEnding(const JsonFields& fields, v1::GenerateRequest& settings) {
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto count = fields.Integer(name)) settings.set_max_tokens(*count);
  }
  settings.set_ignore_eos(fields.Bool("ignore_eos").value_or(false));
  const Json* stops = fields.Find("stop");
  if (stops == nullptr) return;
  if (stops->is_string()) return settings.add_stop(stops->get<std::string>());
  if (!stops->is_array()) return fields.FailType("stop", *stops, "a string or an array of strings");
  for (size_t i = 0; i < stops->size(); ++i) {
    const Json& stop = (*stops)[i];
    if (!stop.is_string()) return fields.FailType(Element("stop", i), stop, "a string");
    settings.add_stop(stop.get<std::string>());
  }
}

void ReadDelivery(const JsonFields& fields, OpenAiCall& call) {
  call.stream = fields.Bool("stream").value_or(false);
  call.return_token_ids = fields.Bool("return_token_ids").value_or(false);
  if (const Json* options = fields.Find("stream_options")) {
    call.include_usage =
        fields.Nested("stream_options", *options).Bool("include_usage").value_or(false);
  }
  call.samples = fields.Integer("n").value_or(1);
  const int most = kMaxChoices / std::max(1, static_cast<int>(call.prompts.size()));
  if (call.samples < 1 || call.samples > most) {
    fields.Fail("n", absl::StrCat("must be from 1 to ", most, ", but is ", call.samples));
  }
}

void ReadCompletion(const JsonFields& fields, OpenAiCall& call) {
  ReadPrompts(fields, call);
  call.settings.set_max_tokens(kDefaultCompletionTokens);
  call.settings.set_echo(fields.Bool("echo").value_or(false));
  if (const auto count = fields.Integer("logprobs")) call.settings.set_logprobs(*count);
}

void ReadChat(const JsonFields& fields, OpenAiCall& call) {
  Refuse(fields, kUnsupportedInChat);
  ReadMessages(fields, call.prompts.emplace_back());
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
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject<Json>(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  OpenAiCall call{.route = route};
  Refuse(fields, kUnsupportedParameters);
  route == OpenAiRoute::kChat ? ReadChat(fields, call) : ReadCompletion(fields, call);
  ReadSampling(fields, *call.settings.mutable_sampling());
  ReadEnding(fields, call.settings);
  ReadDelivery(fields, call);
  RETURN_IF_ERROR(outcome);
  return call;
}

}  // namespace yoke
