// An HTTP/1.1 server with a thread for each connection, so a handler may block.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "common/status.h"
#include "coordinator/api/socket.h"

namespace yoke {

// The largest HTTP body, and the largest gRPC message.
inline constexpr int kMaxRequestBytes = 16 << 20;

struct HttpRequest {
  std::string method;
  std::string path;  // Without the query.
  std::string body;
};

// The answer to one request: either Send once, or StartEvents and then any number of Writes.
// Nothing here fails; writing to a client that has gone does nothing.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  virtual void Send(int status, std::string json) = 0;
  // Starts a text/event-stream, which ends when the handler returns.
  virtual void StartEvents() = 0;
  virtual void Write(std::string_view events) = 0;
  // Whether the client has closed the connection or stopped reading. Does not block.
  virtual bool ClientLeft() = 0;
};

// Called from many threads at once.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  virtual void Handle(const HttpRequest& request, HttpReply& reply) = 0;
  // Answers a request that could not be read.
  virtual void Refuse(int status, const std::string& reason, HttpReply& reply) = 0;
};

class HttpServer {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one. `handler` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& address,
                                                           HttpHandler& handler);
  // Closes every connection, and waits for running handlers to return.
  ~HttpServer();

  // With the port that was picked.
  const std::string& address() const { return listener_->address(); }

 private:
  HttpServer(std::unique_ptr<Listener> listener, HttpHandler& handler);
  void AcceptConnections();

  std::unique_ptr<Listener> listener_;
  HttpHandler& handler_;
  std::thread acceptor_;
};

}  // namespace yoke
