#include "coordinator/api/get_routes.h"

#include <chrono>
#include <ctime>
#include <nlohmann/json.hpp>

#include "absl/time/time.h"
#include "coordinator/api/openai_response.h"
#include "coordinator/api/page.h"
#include "coordinator/service/proto_json.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Counting a large pool's pages takes the kernel a while, and these routes are polled.
constexpr std::chrono::seconds kPoolCountAge(10);

// The page loads nothing, and with trusted types required, no string can become markup in it.
constexpr char kPagePolicy[] =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'";

const std::time_t kStartTime = std::time(nullptr);

void ServePage(const Service& /*service*/, HttpReply& reply) {
  reply.Send(
      200, std::string(StatusPage()),
      {{"Content-Type", "text/html; charset=utf-8"}, {"Content-Security-Policy", kPagePolicy}});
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

void ServeHealth(const Service& service, HttpReply& reply) {
  const v1::StatusResponse status = service.Status();
  reply.Send(status.state() == v1::STATE_READY ? 200 : 503, HealthBody(status));
}

void ServeMetrics(const Service& service, HttpReply& reply) {
  reply.Send(200, service.metrics().Render(service.StatusWithPools(kPoolCountAge)),
             {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}});
}

void ServeJson(const google::protobuf::Message& message, HttpReply& reply) {
  const absl::StatusOr<std::string> json = ToJson(message);
  json.ok() ? reply.Send(200, *json) : reply.Send(500, OpenAiErrorBody(500, json.status()));
}

void ServeStatus(const Service& service, HttpReply& reply) {
  ServeJson(service.StatusWithPools(kPoolCountAge), reply);
}

void ServeTopology(const Service& service, HttpReply& reply) {
  ServeJson(service.Topology(), reply);
}

// Has the fields of both OpenAI's and Anthropic's model objects.
Json ModelJson(const Service& service) {
  const v1::StatusResponse status = service.Status();
  Json model = {{"id", status.model()},
                {"object", "model"},
                {"created", kStartTime},
                {"owned_by", "yoke"},
                {"type", "model"},
                {"lifecycle", "active"},
                {"display_name", status.model()},
                {"created_at", absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromTimeT(kStartTime),
                                                absl::UTCTimeZone())}};
  // The context, as clients of vLLM, OpenRouter and Anthropic read it. The plan settles it.
  for (const char* key : {"max_model_len", "context_length", "max_input_tokens", "max_tokens"}) {
    model[key] = status.has_plan() ? Json(status.plan().context()) : Json();
  }
  return model;
}

void ServeModels(const Service& service, HttpReply& reply) {
  reply.Send(200, DumpJson({{"object", "list"},
                            {"data", Json::array({ModelJson(service)})},
                            {"has_more", false},
                            {"first_id", service.model_name()},
                            {"last_id", service.model_name()}}));
}

// The one model answers to any name, as it does in requests.
void ServeModel(const Service& service, HttpReply& reply) {
  reply.Send(200, DumpJson(ModelJson(service)));
}

constexpr GetRoute kGetRoutes[] = {
    {"/", ServePage, /*is_public=*/true}, {"/health", ServeHealth, /*is_public=*/true},
    {"/metrics", ServeMetrics},           {"/status", ServeStatus},
    {"/topology", ServeTopology},         {"/v1/models", ServeModels},
    {"/v1/models/{id}", ServeModel},
};

}  // namespace

std::span<const GetRoute> GetRoutes() { return kGetRoutes; }

}  // namespace yoke
