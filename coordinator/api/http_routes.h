// /health, and OpenAI's and Anthropic's routes, on top of the service.
#pragma once

#include <cstdint>
#include <string>

#include "coordinator/api/http_server.h"
#include "coordinator/service/service.h"

namespace yoke {

class HttpRoutes final : public HttpHandler {
 public:
  // `service` must outlive this.
  explicit HttpRoutes(const Service& service);

  void Handle(const HttpRequest& request, HttpReply& reply) override;
  void Refuse(int status, const std::string& reason, HttpReply& reply) override;

 private:
  const Service& service_;
  int64_t started_;
};

}  // namespace yoke
