#include "coordinator/api/http_routes.h"

#include <chrono>
#include <ctime>
#include <memory>
#include <utility>
#include <vector>

#include "coordinator/api/openai_request.h"
#include "coordinator/api/openai_response.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A stream that has nothing to say sends a comment this often, so that no client or proxy gives up.
constexpr auto kCommentInterval = 2s;

int HttpStatus(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kFailedPrecondition:
      return 400;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

// The generations behind a call's choices. Destroying it cancels them.
class Choices {
 public:
  absl::Status Start(const Service& service, const OpenAiCall& call) {
    for (int index = 0; index < call.choices(); ++index) {
      ASSIGN_OR_RETURN(std::unique_ptr<Generation> started, service.Generate(call.Request(index)));
      open_.emplace_back(index, std::move(started));
    }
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

 private:
  std::vector<std::pair<int, std::unique_ptr<Generation>>> open_;
};

void SendEvents(Choices& choices, OpenAiResponse& response, HttpReply& reply) {
  reply.StartEvents();
  reply.Write(response.OpeningEvents());
  Clock::time_point last_write = Clock::now();
  while (!choices.finished()) {
    if (reply.ClientLeft()) return;
    std::string events;
    const absl::Status status = choices.Poll([&](int index, const v1::GenerateResponse& news) {
      events += response.Event(index, news);
    });
    if (!status.ok()) return reply.Write(events + ErrorEvents(HttpStatus(status), status));
    if (events.empty() && Clock::now() - last_write < kCommentInterval) continue;
    reply.Write(events.empty() ? ": working\n\n" : events);
    last_write = Clock::now();
  }
  reply.Write(response.ClosingEvents());
}

absl::Status SendWhole(Choices& choices, OpenAiResponse& response, HttpReply& reply) {
  while (!choices.finished()) {
    if (reply.ClientLeft()) return absl::CancelledError("the client closed the connection");
    RETURN_IF_ERROR(choices.Poll(
        [&](int index, const v1::GenerateResponse& news) { response.Collect(index, news); }));
  }
  reply.Send(200, response.Body());
  return absl::OkStatus();
}

// Sends nothing if it fails.
absl::Status Complete(const Service& service, OpenAiRoute route, const std::string& body,
                      HttpReply& reply) {
  ASSIGN_OR_RETURN(const OpenAiCall call, ParseOpenAiCall(route, body));
  Choices choices;
  RETURN_IF_ERROR(choices.Start(service, call));
  OpenAiResponse response(call, service.model_name());
  if (!call.stream) return SendWhole(choices, response, reply);
  SendEvents(choices, response, reply);
  return absl::OkStatus();
}

}  // namespace

HttpRoutes::HttpRoutes(const Service& service) : service_(service), started_(std::time(nullptr)) {}

void HttpRoutes::Handle(const HttpRequest& request, HttpReply& reply) {
  const std::string& path = request.path;
  if (path == "/health" || path == "/v1/models") {
    if (request.method != "GET" && request.method != "HEAD") {
      return Refuse(405, path + " takes GET", reply);
    }
    const v1::StatusResponse status = service_.Status();
    if (path == "/v1/models") return reply.Send(200, ModelsBody(status, started_));
    return reply.Send(status.state() == v1::STATE_READY ? 200 : 503, HealthBody(status));
  }
  if (path == "/v1/completions" || path == "/v1/chat/completions") {
    if (request.method != "POST") return Refuse(405, path + " takes POST", reply);
    const auto route = path == "/v1/completions" ? OpenAiRoute::kCompletions : OpenAiRoute::kChat;
    const absl::Status status = Complete(service_, route, request.body, reply);
    if (!status.ok()) reply.Send(HttpStatus(status), ErrorBody(HttpStatus(status), status));
    return;
  }
  Refuse(404,
         "no such route; there are /health, /v1/models, /v1/completions and /v1/chat/completions",
         reply);
}

void HttpRoutes::Refuse(int status, const std::string& reason, HttpReply& reply) {
  reply.Send(status, ErrorBody(status, absl::InvalidArgumentError(reason)));
}

}  // namespace yoke
