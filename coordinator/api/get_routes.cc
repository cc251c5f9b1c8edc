#include "coordinator/api/get_routes.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/time/time.h"
#include "coordinator/api/page.h"
#include "coordinator/service/proto_json.h"
#include "coordinator/service/states.h"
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

absl::Status Send(const GetCall& call, std::string_view body, int status = 200,
                  const HttpHeaders& headers = {{"Content-Type", "application/json"}}) {
  call.reply.Send(status, body, headers);
  return absl::OkStatus();
}

absl::Status ServePage(const GetCall& call) {
  return Send(
      call, StatusPage(), 200,
      {{"Content-Type", "text/html; charset=utf-8"}, {"Content-Security-Policy", kPagePolicy}});
}

std::string HealthBody(const v1::StatusResponse& status) {
  switch (status.state()) {
    case v1::STATE_READY:
      return DumpJson({{"status", "ok"}});
    case v1::STATE_UNLOADED:
    case v1::STATE_SWAPPING:
      return DumpJson({{"status", "ok"}, {"state", StateName(status.state())}});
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

absl::Status ServeHealth(const GetCall& call) {
  const v1::StatusResponse status = call.service.Status();
  return Send(call, HealthBody(status), IsHealthy(status.state()) ? 200 : 503);
}

absl::Status ServeMetrics(const GetCall& call) {
  return Send(call, call.service.metrics().Render(call.service.StatusWithPools(kPoolCountAge)), 200,
              {{"Content-Type", "text/plain; version=0.0.4; charset=utf-8"}});
}

absl::Status ServeStatus(const GetCall& call) {
  ASSIGN_OR_RETURN(const std::string json, ToJson(call.service.StatusWithPools(kPoolCountAge)));
  return Send(call, json);
}

absl::Status ServeTopology(const GetCall& call) {
  ASSIGN_OR_RETURN(const std::string json, ToJson(call.service.Topology()));
  return Send(call, json);
}

// Has the fields of both OpenAI's and Anthropic's model objects.
Json ModelJson(const v1::ModelStatus& status) {
  Json model = {{"id", status.name()},
                {"object", "model"},
                {"created", kStartTime},
                {"owned_by", "yoke"},
                {"type", "model"},
                {"lifecycle", "active"},
                {"display_name", status.name()},
                {"created_at", absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromTimeT(kStartTime),
                                                absl::UTCTimeZone())}};
  // The context, as clients of vLLM, OpenRouter and Anthropic read it. The plan settles it.
  for (const char* key : {"max_model_len", "context_length", "max_input_tokens", "max_tokens"}) {
    model[key] = status.context() > 0 ? Json(status.context()) : Json();
  }
  return model;
}

absl::Status ServeModels(const GetCall& call) {
  const v1::StatusResponse status = call.service.Status();
  Json models = Json::array();
  for (const v1::ModelStatus& model : status.models()) models.push_back(ModelJson(model));
  return Send(call, DumpJson({{"object", "list"},
                              {"data", std::move(models)},
                              {"has_more", false},
                              {"first_id", call.service.names().front()},
                              {"last_id", call.service.names().back()}}));
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string digits(text.substr(i + 1, 2));
    const bool is_escape =
        text[i] == '%' && digits.size() == 2 && std::ranges::all_of(digits, absl::ascii_isxdigit);
    decoded += is_escape ? absl::HexStringToBytes(digits).front() : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

absl::Status ServeModel(const GetCall& call) {
  ASSIGN_OR_RETURN(const int index, call.service.IndexOf(PercentDecoded(call.id)));
  return Send(call, DumpJson(ModelJson(call.service.Status().models(index))));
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
