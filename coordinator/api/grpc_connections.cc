#include "coordinator/api/grpc_connections.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>
#include <utility>

namespace yoke {
namespace {

// None if the descriptor is closed, or is no socket.
std::optional<ino_t> SocketInode(int descriptor) {
  struct statx found = {};
  const bool is_open = statx(descriptor, "", AT_EMPTY_PATH, STATX_TYPE | STATX_INO, &found) == 0;
  return is_open && S_ISSOCK(found.stx_mode) ? std::optional(found.stx_ino) : std::nullopt;
}

}  // namespace

GrpcConnections::GrpcConnections(std::unique_ptr<Listener> listener, size_t most,
                                 Listener::Taker take, RefusalLog& log)
    : most_(most), take_(std::move(take)), log_(log), listener_(std::move(listener)) {
  listener_->Start([this](int socket) { Take(socket); });
}

void GrpcConnections::Take(int socket) {
  if (HasRoom()) {
    given_[socket] = SocketInode(socket).value_or(0);
    take_(socket);
  } else {
    close(socket);
    log_.Note("a gRPC connection", "UNAVAILABLE", "all connections are in use (--max-connections)");
  }
}

bool GrpcConnections::HasRoom() {
  if (given_.size() < most_) return true;
  std::erase_if(given_, [](const auto& given) { return SocketInode(given.first) != given.second; });
  return given_.size() < most_;
}

}  // namespace yoke
