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

GrpcConnections::GrpcConnections(std::unique_ptr<Listener> listener, size_t most, Taker take)
    : listener_(std::move(listener)),
      most_(most),
      take_(std::move(take)),
      acceptor_([this] { AcceptConnections(); }) {}

GrpcConnections::~GrpcConnections() {
  listener_->Stop();
  acceptor_.join();
}

void GrpcConnections::AcceptConnections() {
  for (int socket = 0; (socket = listener_->AcceptDescriptor()) >= 0;) {
    if (HasRoom()) {
      given_[socket] = SocketInode(socket).value_or(0);
      take_(socket);
    } else {
      close(socket);
    }
  }
}

bool GrpcConnections::HasRoom() {
  if (given_.size() < most_) return true;
  std::erase_if(given_, [](const auto& given) { return SocketInode(given.first) != given.second; });
  return given_.size() < most_;
}

}  // namespace yoke
