// The routes that take a request in JSON.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "coordinator/api/http_server.h"
#include "coordinator/api/responses/response_store.h"
#include "coordinator/service/service.h"

namespace yoke {

// What the routes serve from.
struct Backend {
  const Service& service;
  ResponseStore& responses;
};

struct PostRoute {
  std::string_view path;
  // If it fails before the reply has begun, the caller must answer. It frees `body` when it can.
  absl::Status (*serve)(const Backend& backend, std::string& body, HttpReply& reply);
  std::string (*error_body)(int http_status, const absl::Status& error);
};

std::span<const PostRoute> PostRoutes();

}  // namespace yoke
