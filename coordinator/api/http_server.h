// An HTTP/1.1 server with a thread for each connection, so a handler may block.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "common/base/status.h"
#include "coordinator/api/listener.h"
#include "coordinator/api/server_options.h"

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

// The answer to one request: either Send once, or Start and then any number of Writes.
// Nothing here fails; writing to a client that has gone does nothing.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  // For whichever answer follows.
  virtual void SetHeader(const std::string& name, std::string_view value) = 0;

  virtual void Send(int status, std::string_view body, const HttpHeaders& headers) = 0;
  void Send(int status, std::string_view json) {
    Send(status, json, {{"Content-Type", "application/json"}});
  }
  // Starts an answer with the status 200, whose body ends when the handler returns.
  virtual void Start(const HttpHeaders& headers) = 0;
  virtual void Write(std::string_view text) = 0;
  // Closes the connection instead of ending that body, so the client can tell that it is cut short.
  virtual void BreakOff() = 0;

  virtual bool has_begun() const = 0;
  // Whether the client has closed the connection or stopped reading. Does not block.
  virtual bool ClientLeft() = 0;
};

// Called from many threads at once.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // Sees a request before its body is read. To refuse it, answers it and returns false.
  virtual bool Admit(const HttpRequest& head, HttpReply& reply) = 0;
  virtual void Handle(HttpRequest request, HttpReply& reply) = 0;
  // Answers a request that could not be read. `head` is empty if even its header could not, and
  // `reason` holds none of its text.
  virtual void Refuse(const HttpRequest& head, int status, const std::string& reason,
                      HttpReply& reply) = 0;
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
  class Connections;
  HttpServer(std::unique_ptr<Listener> listener, HttpHandler& handler,
             const ServerOptions& options);

  std::atomic<int> open_calls_ = 0;
  std::unique_ptr<Connections> connections_;
  std::unique_ptr<Listener> listener_;  // Its thread uses the others, so it goes first.
};

}  // namespace yoke
