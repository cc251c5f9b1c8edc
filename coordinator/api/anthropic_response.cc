#include "coordinator/api/anthropic_response.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "coordinator/api/reply_parts.h"
#include "coordinator/service/random_id.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Some clients send thinking back only if it has a signature. Nothing checks it.
constexpr char kSignature[] = "unsigned";

Json ThinkingBlock(const std::string& thinking, const char* signature) {
  return {{"type", "thinking"}, {"thinking", thinking}, {"signature", signature}};
}

Json TextBlock(const std::string& text) { return {{"type", "text"}, {"text", text}}; }

Json ToolBlock(const v1::ToolCallDelta& call, const std::string& input) {
  return {{"type", "tool_use"},
          {"id", call.id()},
          {"name", call.name()},
          {"input", ParseJsonObject(input, "the input").value_or(Json::object())}};
}

Json StopReason(const v1::GenerateResponse& reply) {
  switch (reply.finish_reason()) {
    case v1::FINISH_REASON_END_TOKEN:
      return "end_turn";
    case v1::FINISH_REASON_STOP_STRING:
      return "stop_sequence";
    case v1::FINISH_REASON_LENGTH:
      return reply.context_full() ? "model_context_window_exceeded" : "max_tokens";
    case v1::FINISH_REASON_TOOL_CALLS:
      return "tool_use";
    default:
      return nullptr;
  }
}

Json EndingJson(const v1::GenerateResponse& reply) {
  return {{"stop_reason", StopReason(reply)},
          {"stop_sequence", reply.stop_string().empty() ? Json() : Json(reply.stop_string())}};
}

// The three kinds of input add up to the prompt.
Json AnthropicUsageJson(const v1::Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens() - usage.cached_tokens()},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens()},
          {"output_tokens", usage.completion_tokens()}};
}

const char* ErrorType(int http_status) {
  switch (http_status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 429:
      return "rate_limit_error";
    default:
      return http_status < 500 ? "invalid_request_error" : "api_error";
  }
}

Json AnthropicErrorJson(int http_status, const absl::Status& error) {
  return {{"type", "error"},
          {"error", {{"type", ErrorType(http_status)}, {"message", std::string(error.message())}}}};
}

}  // namespace

AnthropicResponse::AnthropicResponse(std::string model)
    : model_(std::move(model)), id_(RandomId("msg_")) {}

void AnthropicResponse::WriteChoice(int /*choice*/, const JoinedReply& reply, TextSink write) {
  write(DumpJson(MessageJson(reply.response())));
}

std::string AnthropicResponse::OpeningEvents(int prompt_tokens) {
  v1::GenerateResponse empty;
  empty.mutable_usage()->set_prompt_tokens(prompt_tokens);
  return TypedEvent({{"type", "message_start"}, {"message", MessageJson(empty)}});
}

std::string AnthropicResponse::Events(int /*choice*/, const v1::GenerateResponse& response) {
  std::string events;
  if (!response.reasoning().empty()) {
    if (open_block_ != "thinking") events += StartBlock(ThinkingBlock("", ""));
    events += AddToBlock({{"type", "thinking_delta"}, {"thinking", response.reasoning()}});
  }
  ForEachPart(
      response, text_bytes_,
      [&](const std::string& text) {
        if (open_block_ != "text") events += StartBlock(TextBlock(""));
        events += AddToBlock({{"type", "text_delta"}, {"text", text}});
      },
      [&](const v1::ToolCallDelta& piece) {
        if (!piece.id().empty()) events += StartBlock(ToolBlock(piece, "{}"));
        events += AddToBlock({{"type", "input_json_delta"}, {"partial_json", piece.arguments()}});
      });
  if (response.has_usage()) last_ = response;
  return events;
}

std::string AnthropicResponse::ClosingEvents() {
  std::string events = StopBlock();
  events += TypedEvent({{"type", "message_delta"},
                        {"delta", EndingJson(last_)},
                        {"usage", AnthropicUsageJson(last_.usage())}});
  return events + TypedEvent({{"type", "message_stop"}});
}

std::string AnthropicResponse::ErrorEvents(int http_status, const absl::Status& error) const {
  return TypedEvent(AnthropicErrorJson(http_status, error));
}

std::string AnthropicResponse::IdleEvent() { return TypedEvent({{"type", "ping"}}); }

Json AnthropicResponse::MessageJson(const v1::GenerateResponse& reply) const {
  Json content = Json::array();
  if (!reply.reasoning().empty()) content.push_back(ThinkingBlock(reply.reasoning(), kSignature));
  size_t text_bytes = 0;
  ForEachPart(
      reply, text_bytes, [&](const std::string& text) { content.push_back(TextBlock(text)); },
      [&](const v1::ToolCallDelta& call) { content.push_back(ToolBlock(call, call.arguments())); });
  Json message = {{"id", id_},
                  {"type", "message"},
                  {"role", "assistant"},
                  {"model", model_},
                  {"content", std::move(content)},
                  {"usage", AnthropicUsageJson(reply.usage())}};
  message.update(EndingJson(reply));
  return message;
}

std::string AnthropicResponse::StartBlock(const Json& block) {
  const std::string stop = StopBlock();
  open_block_ = block["type"].get<std::string>();
  return stop +
         TypedEvent(
             {{"type", "content_block_start"}, {"index", blocks_}, {"content_block", block}});
}

std::string AnthropicResponse::AddToBlock(const Json& delta) const {
  return TypedEvent({{"type", "content_block_delta"}, {"index", blocks_}, {"delta", delta}});
}

std::string AnthropicResponse::StopBlock() {
  const std::string type = std::exchange(open_block_, {});
  if (type.empty()) return "";
  std::string events;
  if (type == "thinking")
    events = AddToBlock({{"type", "signature_delta"}, {"signature", kSignature}});
  return events + TypedEvent({{"type", "content_block_stop"}, {"index", blocks_++}});
}

std::string AnthropicErrorBody(int http_status, const absl::Status& error) {
  return DumpJson(AnthropicErrorJson(http_status, error));
}

std::string TokenCountBody(int tokens) { return DumpJson({{"input_tokens", tokens}}); }

}  // namespace yoke
