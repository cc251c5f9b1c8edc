// Accepts connections for a gRPC server. gRPC's own listener has no limit on them, and stops for
// good if the process once runs out of descriptors.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <memory>
#include <string>

#include "coordinator/api/listener.h"
#include "coordinator/api/refusal_log.h"

namespace grpc {
class ServerBuilder;
class ServerCredentials;
}  // namespace grpc

namespace yoke {

// What hands connections to the server of `builder`, once that has started.
Listener::Taker TakeConnections(grpc::ServerBuilder& builder,
                                std::shared_ptr<grpc::ServerCredentials> credentials);

class GrpcConnections {
 public:
  // While `most` are open, further connections are closed at once, with a line in `log` that
  // names the `limit`. `log` must outlive this.
  GrpcConnections(std::unique_ptr<Listener> listener, size_t most, Listener::Taker take,
                  RefusalLog& log, const std::string& limit);

 private:
  void Take(int socket);
  bool HasRoom();

  const size_t most_;
  const Listener::Taker take_;
  RefusalLog& log_;
  const std::string refusal_;
  std::map<int, ino_t> given_;  // A socket is open while its descriptor has the same inode.
  const std::unique_ptr<Listener> listener_;  // Its thread uses the others, so it goes first.
};

}  // namespace yoke
