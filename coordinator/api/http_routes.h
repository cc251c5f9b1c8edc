// The page, /health and /metrics, and OpenAI's and Anthropic's routes, on top of the service.
#pragma once

#include <string>

#include "coordinator/api/http_server.h"
#include "coordinator/service/service.h"

namespace yoke {

class HttpRoutes final : public HttpHandler {
 public:
  // `service` must outlive this.
  explicit HttpRoutes(const Service& service, Access access = {});

  bool Admit(const HttpRequest& head, HttpReply& reply) override;
  void Handle(const HttpRequest& request, HttpReply& reply) override;
  void Refuse(int status, const std::string& reason, HttpReply& reply) override;

 private:
  const Service& service_;
  const Access access_;
};

}  // namespace yoke
