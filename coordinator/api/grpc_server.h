// yoke.v1.Inference over gRPC, with reflection and the standard health service.
#pragma once

#include <memory>
#include <string>

#include "common/status.h"
#include "coordinator/service/service.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace yoke {

class GrpcServer {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one. `service` must outlive the server.
  static absl::StatusOr<std::unique_ptr<GrpcServer>> Start(const std::string& address,
                                                           const Service& service);
  // Gives open calls a moment to end, and then cancels them.
  ~GrpcServer();

  // With the port that was picked.
  const std::string& address() const { return address_; }

 private:
  GrpcServer();

  std::unique_ptr<grpc::Service> inference_;
  std::unique_ptr<grpc::Service> health_;
  std::unique_ptr<grpc::Server> server_;
  std::string address_;
};

}  // namespace yoke
