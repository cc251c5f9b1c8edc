// What both servers are given.
#pragma once

#include <chrono>

#include "coordinator/api/access.h"

namespace yoke {

// The largest HTTP body, and the largest gRPC message.
inline constexpr int kMaxRequestBytes = 16 << 20;
// A connection that has had no request for this long is closed.
inline constexpr std::chrono::seconds kIdleConnectionTime(120);

struct ServerOptions {
  Access access;
  // HTTP connections, and as many gRPC calls.
  int max_connections = 512;
  // For a request's header, or gRPC's handshake.
  std::chrono::milliseconds header_time = std::chrono::seconds(10);
  // For a request's body, and for a client to make room for more of its reply.
  std::chrono::milliseconds client_time = std::chrono::seconds(60);
};

}  // namespace yoke
