#include "coordinator/api/http_routes.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "coordinator/api/anthropic_request.h"
#include "coordinator/api/anthropic_response.h"
#include "coordinator/api/get_routes.h"
#include "coordinator/api/openai_request.h"
#include "coordinator/api/openai_response.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How long a stream may be silent.
constexpr auto kIdleInterval = 2s;

int HttpStatus(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kFailedPrecondition:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kAborted:  // The finished reply breaks its schema.
      return 422;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

// The generations behind a call's choices. Destroying it cancels them.
class Choices {
 public:
  absl::Status Add(const Service& service, const v1::GenerateRequest& request) {
    ASSIGN_OR_RETURN(std::unique_ptr<Generation> started, service.Generate(request));
    prompt_tokens_ += started->prompt_tokens();
    open_.emplace_back(count_++, std::move(started));
    return absl::OkStatus();
  }

  // Waits briefly, and passes each choice's news to receive(index, response).
  template <typename Receiver>
  absl::Status Poll(Receiver receive) {
    std::chrono::milliseconds patience = kClientCheckInterval;
    for (const auto& [index, generation] : open_) {
      ASSIGN_OR_RETURN(const auto response, generation->Next(std::exchange(patience, 0ms)));
      if (response) receive(index, *response);
    }
    std::erase_if(open_, [](const auto& choice) { return choice.second->finished(); });
    return absl::OkStatus();
  }

  bool finished() const { return open_.empty(); }
  int count() const { return count_; }
  int prompt_tokens() const { return prompt_tokens_; }

 private:
  std::vector<std::pair<int, std::unique_ptr<Generation>>> open_;
  int count_ = 0;
  int prompt_tokens_ = 0;
};

void SendEvents(Choices& choices, Answer& answer, HttpReply& reply) {
  reply.StartEvents();
  reply.Write(answer.OpeningEvents(choices.prompt_tokens()));
  Clock::time_point last_write = Clock::now();
  while (!choices.finished()) {
    if (reply.ClientLeft()) return;
    std::string events;
    const absl::Status status = choices.Poll(
        [&](int index, const v1::GenerateResponse& news) { events += answer.Events(index, news); });
    if (!status.ok()) return reply.Write(events + answer.ErrorEvents(HttpStatus(status), status));
    if (events.empty() && Clock::now() - last_write < kIdleInterval) continue;
    reply.Write(events.empty() ? answer.IdleEvent() : events);
    last_write = Clock::now();
  }
  reply.Write(answer.ClosingEvents());
}

void Join(const v1::GenerateResponse& news, v1::GenerateResponse& whole) {
  // Merging appends to lists, but would replace these.
  std::string text = std::move(*whole.mutable_text());
  std::string reasoning = std::move(*whole.mutable_reasoning());
  whole.MergeFrom(news);
  whole.set_text(std::move(text) + news.text());
  whole.set_reasoning(std::move(reasoning) + news.reasoning());
}

absl::Status Send(Choices& choices, bool stream, Answer& answer, HttpReply& reply) {
  if (stream) {
    SendEvents(choices, answer, reply);
    return absl::OkStatus();
  }
  std::vector<v1::GenerateResponse> whole(choices.count());
  while (!choices.finished()) {
    if (reply.ClientLeft()) return absl::CancelledError("the client closed the connection");
    RETURN_IF_ERROR(choices.Poll(
        [&](int index, const v1::GenerateResponse& news) { Join(news, whole[index]); }));
  }
  reply.Send(200, answer.Body(whole));
  return absl::OkStatus();
}

template <OpenAiRoute kRoute>
absl::Status ServeOpenAi(const Service& service, const std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const OpenAiCall call, ParseOpenAiCall(kRoute, body));
  Choices choices;
  for (int index = 0; index < call.choices(); ++index) {
    RETURN_IF_ERROR(choices.Add(service, call.Request(index)));
  }
  OpenAiResponse answer(call, service.model_name());
  return Send(choices, call.stream, answer, reply);
}

absl::Status ServeMessages(const Service& service, const std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const AnthropicCall call, ParseAnthropicCall(body));
  Choices choices;
  RETURN_IF_ERROR(choices.Add(service, call.request));
  AnthropicResponse answer(service.model_name());
  return Send(choices, call.stream, answer, reply);
}

absl::Status CountTokens(const Service& service, const std::string& body, HttpReply& reply) {
  ASSIGN_OR_RETURN(const v1::TokenizeRequest request, ParseAnthropicCount(body));
  ASSIGN_OR_RETURN(const v1::TokenizeResponse response, service.Tokenize(request));
  reply.Send(200, TokenCountBody(response.token_ids_size()));
  return absl::OkStatus();
}

struct PostRoute {
  std::string_view path;
  // Sends nothing if it fails.
  absl::Status (*serve)(const Service& service, const std::string& body, HttpReply& reply);
  std::string (*error_body)(int http_status, const absl::Status& error);
};

constexpr PostRoute kPostRoutes[] = {
    {"/v1/completions", ServeOpenAi<OpenAiRoute::kCompletions>, OpenAiErrorBody},
    {"/v1/chat/completions", ServeOpenAi<OpenAiRoute::kChat>, OpenAiErrorBody},
    {"/v1/messages", ServeMessages, AnthropicErrorBody},
    {"/v1/messages/count_tokens", CountTokens, AnthropicErrorBody},
};

void Post(const PostRoute& route, const Service& service, const HttpRequest& request,
          HttpReply& reply) {
  if (request.method != "POST") {
    const absl::Status refusal = absl::InvalidArgumentError(request.path + " takes POST");
    return reply.Send(405, route.error_body(405, refusal));
  }
  const absl::Status status = route.serve(service, request.body, reply);
  if (!status.ok()) reply.Send(HttpStatus(status), route.error_body(HttpStatus(status), status));
}

}  // namespace

HttpRoutes::HttpRoutes(const Service& service, Access access)
    : service_(service), access_(std::move(access)) {}

bool HttpRoutes::Admit(const HttpRequest& head, HttpReply& reply) {
  const auto get = std::ranges::find(GetRoutes(), head.path, &GetRoute::path);
  const std::string_view length = head.Header("content-length");
  const bool has_body =
      !(length.empty() || length == "0") || head.headers.contains("transfer-encoding");
  if (get != GetRoutes().end() && get->is_public && !has_body) return true;
  absl::Status status = access_.CheckProvenance(
      {head.Header("host"), head.Header("origin"), head.Header("sec-fetch-site")});
  status.Update(access_.CheckKey(head.Header("authorization"), head.Header("x-api-key")));
  if (status.ok()) return true;
  const auto* post = std::ranges::find(kPostRoutes, head.path, &PostRoute::path);
  const auto error_body = post != std::end(kPostRoutes) ? post->error_body : OpenAiErrorBody;
  reply.Send(HttpStatus(status), error_body(HttpStatus(status), status));
  return false;
}

void HttpRoutes::Handle(const HttpRequest& request, HttpReply& reply) {
  std::vector<std::string> paths;
  for (const GetRoute& route : GetRoutes()) {
    paths.emplace_back(route.path);
    if (request.path != route.path) continue;
    if (request.method == "GET" || request.method == "HEAD") return route.serve(service_, reply);
    return Refuse(405, request.path + " takes GET", reply);
  }
  for (const PostRoute& route : kPostRoutes) {
    paths.emplace_back(route.path);
    if (request.path == route.path) return Post(route, service_, request, reply);
  }
  Refuse(404, "no such route; there are " + absl::StrJoin(paths, ", "), reply);
}

void HttpRoutes::Refuse(int status, const std::string& reason, HttpReply& reply) {
  reply.Send(status, OpenAiErrorBody(status, absl::InvalidArgumentError(reason)));
}

}  // namespace yoke
