#include "coordinator/api/openai_response.h"

#include <algorithm>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/service/random_id.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr char kDoneEvent[] = "data: [DONE]\n\n";

std::string DataEvent(const Json& value) { return absl::StrCat("data: ", DumpJson(value), "\n\n"); }

int64_t Characters(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Names are the keys of `top_logprobs`, so tokens that are not text need distinct ones too.
std::string TokenName(const v1::TokenLogprob& token) {
  const std::string& piece = token.piece();
  if (piece.empty()) return absl::StrCat("token_id:", token.id());
  if (ValidUtf8Prefix(piece) == piece.size()) return piece;
  std::string name = "bytes:";
  for (const char byte : piece) absl::StrAppendFormat(&name, "\\x%02x", static_cast<uint8_t>(byte));
  return name;
}

Json ChatToken(const v1::TokenLogprob& token) {
  return {{"token", TokenName(token)},
          {"logprob", token.logprob()},
          {"bytes", std::vector<uint8_t>(token.piece().begin(), token.piece().end())}};
}

Json ChatLogprobs(const v1::GenerateResponse& response) {
  Json content = Json::array();
  for (const v1::Logprobs& position : response.logprobs()) {
    Json& top = content.emplace_back(ChatToken(position.token()))["top_logprobs"] = Json::array();
    for (const v1::TokenLogprob& token : position.top()) top.push_back(ChatToken(token));
  }
  return {{"content", std::move(content)}};
}

// Advances `characters` past the response's tokens.
Json CompletionLogprobs(const v1::GenerateResponse& response, int64_t& characters) {
  Json tokens = Json::array();
  Json logprobs = Json::array();
  Json tops = Json::array();
  Json offsets = Json::array();
  const auto add = [&](const v1::Logprobs& position) {
    tokens.push_back(TokenName(position.token()));
    logprobs.push_back(position.token().logprob());
    Json& top = tops.emplace_back(Json::object());
    for (const v1::TokenLogprob& token : position.top()) {
      top.emplace(TokenName(token), token.logprob());
    }
    offsets.push_back(characters);
    characters += Characters(position.token().piece());
  };
  const v1::Echo& prompt = response.prompt();
  if (!prompt.logprobs().empty()) {
    add(prompt.logprobs(0));
    logprobs[0] = tops[0] = nullptr;
    // A beginning-of-text token that the tokenizer added is not in the text.
    if (!prompt.text().starts_with(prompt.logprobs(0).token().piece())) characters = 0;
    std::for_each(prompt.logprobs().begin() + 1, prompt.logprobs().end(), add);
    characters = Characters(prompt.text());
  }
  std::ranges::for_each(response.logprobs(), add);
  return {{"tokens", std::move(tokens)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

bool HasNews(const v1::GenerateResponse& response) {
  return !response.text().empty() || !response.reasoning().empty() ||
         !response.tool_calls().empty() || !response.tool_call_deltas().empty() ||
         !response.logprobs().empty() || response.has_prompt() || response.has_usage();
}

Json FinishReason(v1::FinishReason reason) {
  if (reason == v1::FINISH_REASON_UNSPECIFIED) return nullptr;
  if (reason == v1::FINISH_REASON_TOOL_CALLS) return "tool_calls";
  return reason == v1::FINISH_REASON_LENGTH ? "length" : "stop";
}

Json ErrorJson(int http_status, const absl::Status& error) {
  const std::optional<std::string> parameter = ParameterOf(error);
  return {{"error",
           {{"message", std::string(error.message())},
            {"type", http_status < 500 ? "invalid_request_error" : "server_error"},
            {"param", parameter ? Json(*parameter) : Json()},
            {"code", absl::IsOutOfRange(error) ? Json("context_length_exceeded") : Json()}}}};
}

}  // namespace

OpenAiResponse::OpenAiResponse(const OpenAiCall& call, std::string model)
    : call_(call),
      model_(std::move(model)),
      id_(RandomId(call.route == OpenAiRoute::kChat ? "chatcmpl-" : "cmpl-")),
      created_(std::time(nullptr)),
      choices_(call.choices(), Choice{OpenAiMessage(call)}) {}

std::string OpenAiResponse::OpeningEvents(int /*prompt_tokens*/) {
  if (call_.route != OpenAiRoute::kChat) return "";
  std::string events;
  for (int index = 0; index < call_.choices(); ++index) {
    Json chunk = Envelope();
    chunk["choices"].push_back({{"index", index},
                                {"delta", {{"role", "assistant"}, {"content", ""}}},
                                {"logprobs", nullptr},
                                {"finish_reason", nullptr}});
    events += DataEvent(chunk);
  }
  return events;
}

std::string OpenAiResponse::Events(int choice, const v1::GenerateResponse& response) {
  // Some clients take even empty content for the end of the reasoning.
  if (!HasNews(response) && !call_.return_token_ids) return "";
  Json chunk = Envelope();
  chunk["choices"].push_back(ChoiceJson(choice, response));
  return DataEvent(chunk);
}

std::string OpenAiResponse::ClosingEvents() {
  if (!call_.include_usage) return kDoneEvent;
  Json chunk = Envelope();
  chunk["usage"] = UsageJson();
  return DataEvent(chunk) + kDoneEvent;
}

std::string OpenAiResponse::ErrorEvents(int http_status, const absl::Status& error) const {
  return DataEvent(ErrorJson(http_status, error)) + kDoneEvent;
}

std::string OpenAiResponse::IdleEvent() const { return ": working\n\n"; }

std::string OpenAiResponse::Body(std::span<const v1::GenerateResponse> choices) {
  Json body = Envelope();
  for (int index = 0; index < call_.choices(); ++index) {
    body["choices"].push_back(ChoiceJson(index, choices[index]));
  }
  body["usage"] = UsageJson();
  return DumpJson(body);
}

Json OpenAiResponse::Envelope() const {
  const char* chat_object = call_.stream ? "chat.completion.chunk" : "chat.completion";
  Json envelope = {{"id", id_},
                   {"object", call_.route == OpenAiRoute::kChat ? chat_object : "text_completion"},
                   {"created", created_},
                   {"model", model_},
                   {"choices", Json::array()}};
  if (call_.include_usage) envelope["usage"] = nullptr;
  return envelope;
}

Json OpenAiResponse::ChoiceJson(int index, const v1::GenerateResponse& response) {
  const bool chat = call_.route == OpenAiRoute::kChat;
  if (response.has_usage()) choices_[index].usage = response.usage();
  Json choice = {{"index", index}};
  if (!chat) {
    choice["text"] = response.prompt().text() + response.text();
  } else if (call_.stream) {
    choice["delta"] = choices_[index].message.Delta(response);
  } else {
    choice["message"] = choices_[index].message.Whole(response);
  }
  choice["logprobs"] = nullptr;
  if (call_.settings.has_logprobs()) {
    choice["logprobs"] =
        chat ? ChatLogprobs(response) : CompletionLogprobs(response, choices_[index].characters);
  }
  choice["finish_reason"] = FinishReason(response.finish_reason());
  if (call_.return_token_ids) {
    choice["token_ids"] = std::vector(response.token_ids().begin(), response.token_ids().end());
  }
  return choice;
}

Json OpenAiResponse::UsageJson() const {
  int64_t prompt = 0;
  int64_t cached = 0;
  int64_t completion = 0;
  for (int index = 0; index < call_.choices(); ++index) {
    const v1::Usage& usage = choices_[index].usage;
    completion += usage.completion_tokens();
    if (index % call_.samples != 0) continue;  // A prompt counts once, however many samples it has.
    prompt += usage.prompt_tokens();
    cached += usage.cached_tokens();
  }
  return {{"prompt_tokens", prompt},
          {"completion_tokens", completion},
          {"total_tokens", prompt + completion},
          {"prompt_tokens_details", {{"cached_tokens", cached}}}};
}

std::string OpenAiErrorBody(int http_status, const absl::Status& error) {
  return DumpJson(ErrorJson(http_status, error));
}

std::string ModelsBody(const v1::StatusResponse& status, int64_t created) {
  const Json model = {
      {"id", status.model()}, {"object", "model"}, {"created", created}, {"owned_by", "yoke"}};
  return DumpJson({{"object", "list"}, {"data", Json::array({model})}});
}

std::string HealthBody(const v1::StatusResponse& status) {
  switch (status.state()) {
    case v1::STATE_READY:
      return DumpJson({{"status", "ok"}});
    case v1::STATE_LOADING:
      return DumpJson({{"status", "loading"},
                       {"activity", status.progress().activity()},
                       {"done_bytes", status.progress().done_bytes()},
                       {"total_bytes", status.progress().total_bytes()}});
    case v1::STATE_RECOVERING:
      return DumpJson({{"status", "recovering"},
                       {"reason", status.error()},
                       {"done_bytes", status.progress().done_bytes()},
                       {"total_bytes", status.progress().total_bytes()}});
    case v1::STATE_FAILED:
      return DumpJson({{"status", "failed"}, {"reason", status.error()}});
    default:
      return DumpJson({{"status", "stopping"}});
  }
}

}  // namespace yoke
