// Accepts connections for a gRPC server. gRPC's own listener has no limit on them, and stops for
// good if the process once runs out of descriptors.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <thread>

#include "coordinator/api/socket.h"

namespace yoke {

class GrpcConnections {
 public:
  // Takes a socket, and closes it whenever it is done.
  using Taker = std::function<void(int socket)>;

  // While `most` are open, further connections are closed at once.
  GrpcConnections(std::unique_ptr<Listener> listener, size_t most, Taker take);
  ~GrpcConnections();

 private:
  void AcceptConnections();
  bool HasRoom();

  const std::unique_ptr<Listener> listener_;
  const size_t most_;
  const Taker take_;
  std::map<int, ino_t> given_;  // A socket is open while its descriptor has the same inode.
  std::thread acceptor_;
};

}  // namespace yoke
