#include "coordinator/api/openai_response.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/api/openai_logprobs.h"
#include "coordinator/service/parameter_error.h"
#include "coordinator/service/random_id.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

constexpr char kDoneEvent[] = "data: [DONE]\n\n";

// An object's JSON without its closing brace, so that further members can follow.
std::string Unclosed(const Json& object) {
  std::string text = DumpJson(object);
  text.pop_back();
  return text;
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

Json ErrorCode(const absl::Status& error) {
  if (absl::IsOutOfRange(error)) return "context_length_exceeded";
  if (absl::IsNotFound(error) && ParameterOf(error) == "model") return "model_not_found";
  return nullptr;
}

Json OpenAiErrorJson(int http_status, const absl::Status& error) {
  const std::optional<std::string> parameter = ParameterOf(error);
  return {{"error",
           {{"message", std::string(error.message())},
            {"type", http_status < 500 ? "invalid_request_error" : "server_error"},
            {"param", parameter ? Json(*parameter) : Json()},
            {"code", ErrorCode(error)}}}};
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
    const Json choice = {{"index", index},
                         {"delta", {{"role", "assistant"}, {"content", ""}}},
                         {"logprobs", nullptr},
                         {"finish_reason", nullptr}};
    absl::StrAppend(&events, "data: ", Opening(), DumpJson(choice), "]}\n\n");
  }
  return events;
}

std::string OpenAiResponse::Events(int choice, const v1::GenerateResponse& response) {
  // Some clients take even empty content for the end of the reasoning.
  if (!HasNews(response) && !call_.return_token_ids) return "";
  std::string event = "data: " + Opening();
  WriteChoiceJson(choice, response, response.prompt().logprobs(), response.logprobs(),
                  [&](std::string_view text) { event += text; });
  event += "]}\n\n";
  return event;
}

std::string OpenAiResponse::ClosingEvents() {
  if (!call_.include_usage) return kDoneEvent;
  return absl::StrCat("data: ", Opening(/*usage_follows=*/true), Closing(), "\n\n", kDoneEvent);
}

std::string OpenAiResponse::ErrorEvents(int http_status, const absl::Status& error) const {
  return absl::StrCat("data: ", OpenAiErrorBody(http_status, error), "\n\n", kDoneEvent);
}

void OpenAiResponse::WriteChoice(int choice, const JoinedReply& reply, TextSink write) {
  write(choice == 0 ? Opening(/*usage_follows=*/true) : ",");
  WriteChoiceJson(choice, reply.response(), reply.prompt_logprobs(), reply.logprobs(), write);
  if (choice + 1 == call_.choices()) write(Closing());
}

std::string OpenAiResponse::Opening(bool usage_follows) const {
  const char* chat_object = call_.stream ? "chat.completion.chunk" : "chat.completion";
  Json envelope = {{"id", id_},
                   {"object", call_.route == OpenAiRoute::kChat ? chat_object : "text_completion"},
                   {"created", created_},
                   {"model", model_}};
  if (call_.include_usage && !usage_follows) envelope["usage"] = nullptr;
  return Unclosed(envelope) + R"(,"choices":[)";
}

std::string OpenAiResponse::Closing() const {
  return absl::StrCat(R"(],"usage":)", DumpJson(UsageJson()), "}");
}

template <typename Positions>
void OpenAiResponse::WriteChoiceJson(int index, const v1::GenerateResponse& response,
                                     const Positions& prompt_logprobs, const Positions& logprobs,
                                     TextSink write) {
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
  choice["finish_reason"] = FinishReason(response.finish_reason());
  if (call_.return_token_ids) {
    choice["token_ids"] = std::vector(response.token_ids().begin(), response.token_ids().end());
  }
  write(Unclosed(choice) + R"(,"logprobs":)");
  if (!call_.settings.has_logprobs()) return write("null}");
  LogprobsWriter writer(call_.route, choices_[index].characters, write);
  for (const v1::Logprobs& position : prompt_logprobs) {
    writer.AddOfPrompt(position, response.prompt().text());
  }
  for (const v1::Logprobs& position : logprobs) writer.Add(position);
  writer.Finish();
  write("}");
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
  return DumpJson(OpenAiErrorJson(http_status, error));
}

}  // namespace yoke
