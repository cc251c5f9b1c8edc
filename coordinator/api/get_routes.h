// The routes that only tell about the server.
#pragma once

#include <span>
#include <string_view>

#include "coordinator/api/http_server.h"
#include "coordinator/service/service.h"

namespace yoke {

struct GetCall {
  const Service& service;
  std::string_view id;  // What stands for the path's {id}, still percent-encoded.
  HttpReply& reply;
};

struct GetRoute {
  std::string_view path;                       // A final {id} stands for any text.
  absl::Status (*serve)(const GetCall& call);  // If it fails, the caller must answer.
  bool is_public = false;                      // Anyone may ask, even without the key.
};

std::span<const GetRoute> GetRoutes();

}  // namespace yoke
