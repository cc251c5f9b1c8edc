#include "coordinator/api/get_routes.h"

#include <chrono>
#include <ctime>

#include "coordinator/api/openai_response.h"
#include "coordinator/api/page.h"
#include "coordinator/service/proto_json.h"

namespace yoke {
namespace {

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

void ServeModels(const Service& service, HttpReply& reply) {
  reply.Send(200, ModelsBody(service.Status(), kStartTime));
}

constexpr GetRoute kGetRoutes[] = {
    {"/", ServePage, /*is_public=*/true}, {"/health", ServeHealth, /*is_public=*/true},
    {"/metrics", ServeMetrics},           {"/status", ServeStatus},
    {"/topology", ServeTopology},         {"/v1/models", ServeModels},
};

}  // namespace

std::span<const GetRoute> GetRoutes() { return kGetRoutes; }

}  // namespace yoke
