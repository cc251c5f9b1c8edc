// An HTTP/1.1 server with a thread for each connection, so a handler may block.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

#include "common/status.h"
#include "coordinator/api/server_options.h"
#include "coordinator/api/socket.h"

namespace yoke {

using HttpHeaders = std::map<std::string, std::string, std::less<>>;

struct HttpRequest {
  // Empty if there is none.
  std::string_view Header(std::string_view lower_case_name) const {
    const auto header = headers.find(lower_case_name);
    return header == headers.end() ? std::string_view() : header->second;
  }

  std::string method;
  std::string path;  // Without the query.
  std::string body;
  HttpHeaders headers;
};

// The answer to one request: either Send once, or StartEvents and then any number of Writes.
// Nothing here fails; writing to a client that has gone does nothing.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  virtual void Send(int status, std::string body, const HttpHeaders& headers) = 0;
  void Send(int status, std::string json) {
    Send(status, std::move(json), {{"Content-Type", "application/json"}});
  }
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

  // Sees a request before its body is read. To refuse it, answers it and returns false.
  virtual bool Admit(const HttpRequest& /*head*/, HttpReply& /*reply*/) { return true; }
  virtual void Handle(const HttpRequest& request, HttpReply& reply) = 0;
  // Answers a request that could not be read.
  virtual void Refuse(int status, const std::string& reason, HttpReply& reply) = 0;
};

class HttpServer {
 public:
  // `address` is HOST:PORT, where port 0 picks a free one. `handler` must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& address,
                                                           HttpHandler& handler,
                                                           const ServerOptions& options = {});
  // Closes every connection, and waits for running handlers to return.
  ~HttpServer();

  // With the port that was picked.
  const std::string& address() const { return listener_->address(); }
  // Requests that are being answered.
  int open_calls() const { return open_calls_; }

 private:
  HttpServer(std::unique_ptr<Listener> listener, HttpHandler& handler, ServerOptions options);
  void AcceptConnections();

  std::unique_ptr<Listener> listener_;
  HttpHandler& handler_;
  const ServerOptions options_;
  std::atomic<int> open_calls_ = 0;
  std::thread acceptor_;
};

}  // namespace yoke
