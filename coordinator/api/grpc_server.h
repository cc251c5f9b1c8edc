// yoke.v1.Inference over gRPC, with reflection and the standard health service.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "common/base/status.h"
#include "coordinator/api/refusal_log.h"
#include "coordinator/api/server_options.h"
#include "coordinator/service/service.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace yoke {

class GrpcConnections;

// The paths of two PEM files.
struct TlsFiles {
  std::string certificates;  // The server's own first.
  std::string key;
};

// Health and reflection need no API key.
class GrpcServer {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one. `service` and `log` must outlive the
  // server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const std::string& address,
                                                           const Service& service, RefusalLog& log,
                                                           const ServerOptions& options = {},
                                                           const std::optional<TlsFiles>& tls = {});
  // Gives open calls a moment to end, and then cancels them.
  ~GrpcServer();

  // With the port that was picked.
  const std::string& address() const { return address_; }
  // Calls of yoke.v1.Inference that are being answered.
  int open_calls() const { return open_calls_; }

 private:
  GrpcServer();

  std::atomic<int> open_calls_ = 0;
  std::unique_ptr<grpc::Service> inference_;
  std::unique_ptr<grpc::Service> health_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<GrpcConnections> connections_;
  std::string address_;
};

}  // namespace yoke
