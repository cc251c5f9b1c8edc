// Lets HTTP requests in or not, passes them to their routes, and answers and logs their failures.
#pragma once

#include <string>

#include "coordinator/api/http_server.h"
#include "coordinator/api/refusal_log.h"
#include "coordinator/api/responses/response_store.h"
#include "coordinator/service/service.h"

namespace yoke {

class HttpRoutes final : public HttpHandler {
 public:
  // `service` and `log` must outlive this.
  HttpRoutes(const Service& service, RefusalLog& log, Access access);

  bool Admit(const HttpRequest& head, HttpReply& reply) override;
  void Handle(HttpRequest request, HttpReply& reply) override;
  void Refuse(const HttpRequest& head, int status, const std::string& reason,
              HttpReply& reply) override;

 private:
  absl::Status CheckAccess(const HttpRequest& head) const;
  void FailUnless(const absl::Status& status, const HttpRequest& head, HttpReply& reply);
  void Fail(const HttpRequest& head, int status, const absl::Status& error,
            const std::string& loggable_cause, HttpReply& reply);

  const Service& service_;
  RefusalLog& log_;
  const Access access_;
  ResponseStore responses_;
};

}  // namespace yoke
