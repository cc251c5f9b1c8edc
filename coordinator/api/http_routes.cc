#include "coordinator/api/http_routes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "coordinator/api/delivery.h"
#include "coordinator/api/get_routes.h"
#include "coordinator/api/openai_response.h"
#include "coordinator/api/post_routes.h"
#include "coordinator/memory/memory_guard.h"

namespace yoke {
namespace {

constexpr std::string_view kMethods[] = {"GET", "HEAD",  "POST",  "OPTIONS",
                                         "PUT", "PATCH", "DELETE"};

// Null if there is none.
template <typename Route>
const Route* Find(std::span<const Route> routes, std::string_view path) {
  const auto route = std::ranges::find_if(routes, [&](const Route& candidate) {
    const size_t id = candidate.path.find("{id}");
    return path.substr(0, id) == candidate.path.substr(0, id);
  });
  return route == routes.end() ? nullptr : &*route;
}

std::string AllPaths() {
  std::vector<std::string> paths;
  for (const GetRoute& route : GetRoutes()) paths.emplace_back(route.path);
  for (const PostRoute& route : PostRoutes()) paths.emplace_back(route.path);
  return absl::StrJoin(paths, ", ");
}

// A client chooses the method and the path, so only known ones reach the log.
std::string LoggableRoute(const HttpRequest& head) {
  if (head.method.empty()) return "an HTTP request";
  const std::string method = std::ranges::count(kMethods, head.method) > 0 ? head.method : "HTTP";
  if (const auto* get = Find(GetRoutes(), head.path)) return method + " " + std::string(get->path);
  return method + " " + (Find(PostRoutes(), head.path) != nullptr ? head.path : "(unknown route)");
}

bool HasBody(const HttpRequest& head) {
  const std::string_view length = head.Header("content-length");
  return !(length.empty() || length == "0") || head.headers.contains("transfer-encoding");
}

// A browser sends one, without credentials, before most requests to another origin.
bool IsPreflight(const HttpRequest& head) {
  return head.method == "OPTIONS" && head.headers.contains("access-control-request-method") &&
         !HasBody(head);
}

void AnswerPreflight(const HttpRequest& request, HttpReply& reply) {
  HttpHeaders headers = {{"Access-Control-Allow-Methods", "GET, HEAD, POST"},
                         {"Access-Control-Allow-Private-Network", "true"},
                         {"Access-Control-Max-Age", "600"}};
  // The SDKs send headers of their own, and a wildcard would not cover Authorization.
  if (const auto asked = request.Header("access-control-request-headers"); !asked.empty()) {
    headers.emplace("Access-Control-Allow-Headers", asked);
  }
  reply.Send(204, "", headers);
}

}  // namespace

HttpRoutes::HttpRoutes(const Service& service, RefusalLog& log, Access access)
    : service_(service), log_(log), access_(std::move(access)) {}

bool HttpRoutes::Admit(const HttpRequest& head, HttpReply& reply) {
  if (access_.has_origins()) reply.SetHeader("Vary", "Origin");
  if (access_.AllowsOrigin(head.Header("origin"))) {
    reply.SetHeader("Access-Control-Allow-Origin", head.Header("origin"));
    reply.SetHeader("Access-Control-Expose-Headers", "Retry-After, X-Should-Retry");
  }
  const absl::Status status = CheckAccess(head);
  FailUnless(status, head, reply);
  return status.ok();
}

absl::Status HttpRoutes::CheckAccess(const HttpRequest& head) const {
  if (IsPreflight(head)) {
    if (access_.AllowsOrigin(head.Header("origin"))) return absl::OkStatus();
    return absl::PermissionDeniedError("no --cors-origin names the origin of this web page");
  }
  const GetRoute* get = Find(GetRoutes(), head.path);
  if (get != nullptr && get->is_public && !HasBody(head)) return absl::OkStatus();
  RETURN_IF_ERROR(access_.CheckProvenance(
      {head.Header("host"), head.Header("origin"), head.Header("sec-fetch-site")}));
  return access_.CheckKey(head.Header("authorization"), head.Header("x-api-key"));
}

void HttpRoutes::Handle(HttpRequest request, HttpReply& reply) {
  if (IsPreflight(request)) return AnswerPreflight(request, reply);
  if (const GetRoute* get = Find(GetRoutes(), request.path)) {
    if (request.method != "GET" && request.method != "HEAD") {
      return Refuse(request, 405, std::string(get->path) + " takes GET", reply);
    }
    const std::string id = request.path.substr(std::min(get->path.find('{'), request.path.size()));
    return FailUnless(get->serve({service_, id, reply}), request, reply);
  }
  const PostRoute* post = Find(PostRoutes(), request.path);
  if (post == nullptr) {
    const absl::Status error = absl::NotFoundError("no such route; there are " + AllPaths());
    return Fail(request, 404, error, "no such route", reply);
  }
  if (request.method != "POST") return Refuse(request, 405, request.path + " takes POST", reply);
  const absl::Status status =
      Guarded([&] { return post->serve({service_, responses_}, request.body, reply); });
  if (absl::IsCancelled(status)) return reply.BreakOff();
  FailUnless(status, request, reply);
}

void HttpRoutes::FailUnless(const absl::Status& status, const HttpRequest& head, HttpReply& reply) {
  if (!status.ok()) Fail(head, HttpStatus(status), status, LoggableCause(status), reply);
}

void HttpRoutes::Refuse(const HttpRequest& head, int status, const std::string& reason,
                        HttpReply& reply) {
  Fail(head, status, absl::InvalidArgumentError(reason), reason, reply);
}

void HttpRoutes::Fail(const HttpRequest& head, int status, const absl::Status& error,
                      const std::string& loggable_cause, HttpReply& reply) {
  log_.Note(LoggableRoute(head), std::to_string(status), loggable_cause);
  if (reply.has_begun()) return;
  const PostRoute* post = Find(PostRoutes(), head.path);
  reply.Send(status, (post != nullptr ? post->error_body : OpenAiErrorBody)(status, error));
}

}  // namespace yoke
