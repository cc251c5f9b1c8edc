#include "coordinator/api/grpc_connections.h"

#include <fcntl.h>
#include <grpcpp/server_builder.h>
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

Listener::Taker TakeConnections(grpc::ServerBuilder& builder,
                                std::shared_ptr<grpc::ServerCredentials> credentials) {
  using Acceptor = grpc::experimental::ExternalConnectionAcceptor;
  const std::shared_ptr<Acceptor> acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      std::move(credentials));
  return [acceptor](int socket) {
    Acceptor::NewConnectionParameters connection;
    connection.fd = socket;
    acceptor->HandleNewConnection(&connection);
  };
}

GrpcConnections::GrpcConnections(std::unique_ptr<Listener> listener, size_t most,
                                 Listener::Taker take, RefusalLog& log, const std::string& limit)
    : most_(most),
      take_(std::move(take)),
      log_(log),
      refusal_("all connections are in use (" + limit + ")"),
      listener_(std::move(listener)) {
  listener_->Start([this](int socket) { Take(socket); });
}

void GrpcConnections::Take(int socket) {
  if (HasRoom()) {
    given_[socket] = SocketInode(socket).value_or(0);
    take_(socket);
  } else {
    close(socket);
    log_.Note("a gRPC connection", "UNAVAILABLE", refusal_);
  }
}

bool GrpcConnections::HasRoom() {
  if (given_.size() < most_) return true;
  std::erase_if(given_, [](const auto& given) { return SocketInode(given.first) != given.second; });
  return given_.size() < most_;
}

}  // namespace yoke
