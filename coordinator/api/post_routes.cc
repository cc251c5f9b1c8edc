#include "coordinator/api/post_routes.h"

#include <utility>

#include "coordinator/api/anthropic_request.h"
#include "coordinator/api/anthropic_response.h"
#include "coordinator/api/delivery.h"
#include "coordinator/api/openai_request.h"
#include "coordinator/api/openai_response.h"
#include "coordinator/api/responses/responses_answer.h"
#include "coordinator/api/tokenizer_routes.h"

namespace yoke {
namespace {

template <OpenAiRoute kRoute>
absl::Status ServeOpenAi(const Backend& backend, std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const OpenAiCall call, ParseOpenAiCall(kRoute, std::exchange(body, {})));
  const auto request_of = [&](int prompt) { return call.Request(prompt); };
  ASSIGN_OR_RETURN(Choices choices,
                   Choices::Start(backend.service, request_of, call.choices() / call.samples,
                                  call.samples, [&] { return reply.ClientLeft(); }));
  OpenAiResponse answer(call, choices.model_name());
  return (call.stream ? SendEvents : SendBody)(choices, answer, reply);
}

absl::StatusOr<Choices> StartOne(const Service& service, const v1::GenerateRequest& request,
                                 HttpReply& reply) {
  const auto request_of = [&request](int /*prompt*/) { return request; };
  return Choices::Start(service, request_of, /*prompts=*/1, /*samples=*/1,
                        [&] { return reply.ClientLeft(); });
}

absl::Status ServeResponses(const Backend& backend, std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const ResponsesCall call,
                   ParseResponsesCall(std::exchange(body, {}), backend.responses));
  ASSIGN_OR_RETURN(Choices choices, StartOne(backend.service, call.request, reply));
  ResponsesAnswer answer(call, choices.model_name(), backend.responses);
  return (call.stream ? SendEvents : SendBody)(choices, answer, reply);
}

absl::Status ServeMessages(const Backend& backend, std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const AnthropicCall call, ParseAnthropicCall(std::exchange(body, {})));
  ASSIGN_OR_RETURN(Choices choices, StartOne(backend.service, call.request, reply));
  AnthropicResponse answer(choices.model_name());
  return (call.stream ? SendEvents : SendBody)(choices, answer, reply);
}

absl::Status CountTokens(const Backend& backend, std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const v1::TokenizeRequest request, ParseAnthropicCount(std::exchange(body, {})));
  ASSIGN_OR_RETURN(const v1::TokenizeResponse response, backend.service.Tokenize(request));
  reply.Send(200, TokenCountBody(response.token_ids_size()));
  return absl::OkStatus();
}

template <absl::StatusOr<std::string> kAnswer(const Service&, std::string_view)>
absl::Status ServeJson(const Backend& backend, std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const std::string json, kAnswer(backend.service, body));
  reply.Send(200, json);
  return absl::OkStatus();
}

constexpr PostRoute kPostRoutes[] = {
    {"/v1/completions", ServeOpenAi<OpenAiRoute::kCompletions>, OpenAiErrorBody},
    {"/v1/chat/completions", ServeOpenAi<OpenAiRoute::kChat>, OpenAiErrorBody},
    {"/v1/responses", ServeResponses, OpenAiErrorBody},
    {"/v1/messages", ServeMessages, AnthropicErrorBody},
    {"/v1/messages/count_tokens", CountTokens, AnthropicErrorBody},
    {"/tokenize", ServeJson<AnswerTokenize>, OpenAiErrorBody},
    {"/detokenize", ServeJson<AnswerDetokenize>, OpenAiErrorBody},
    {"/apply-template", ServeJson<AnswerApplyTemplate>, OpenAiErrorBody},
};

}  // namespace

std::span<const PostRoute> PostRoutes() { return kPostRoutes; }

}  // namespace yoke
