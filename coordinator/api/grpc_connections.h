// Accepts connections for a gRPC server. gRPC's own listener has no limit on them, and stops for
// good if the process once runs out of descriptors.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <map>
#include <memory>

#include "coordinator/api/listener.h"
#include "coordinator/api/refusal_log.h"

namespace yoke {

class GrpcConnections {
 public:
  // While `most` are open, further connections are closed at once. `log` must outlive this.
  GrpcConnections(std::unique_ptr<Listener> listener, size_t most, Listener::Taker take,
                  RefusalLog& log);

 private:
  void Take(int socket);
  bool HasRoom();

  const size_t most_;
  const Listener::Taker take_;
  RefusalLog& log_;
  std::map<int, ino_t> given_;  // A socket is open while its descriptor has the same inode.
  const std::unique_ptr<Listener> listener_;  // Its thread uses the others, so it goes first.
};

}  // namespace yoke
