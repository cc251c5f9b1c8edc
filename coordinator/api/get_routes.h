// The routes that only tell about the server.
#pragma once

#include <span>
#include <string_view>

#include "coordinator/api/http_server.h"
#include "coordinator/service/service.h"

namespace yoke {

struct GetRoute {
  std::string_view path;  // A final {id} stands for any text.
  void (*serve)(const Service& service, HttpReply& reply);
  bool is_public = false;  // Anyone may ask, even without the key.
};

std::span<const GetRoute> GetRoutes();

}  // namespace yoke
