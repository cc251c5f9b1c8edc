#include "coordinator/api/http_server.h"

#include <boost/beast/core/buffers_cat.hpp>
#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <chrono>
#include <future>
#include <list>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"

namespace yoke {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using namespace std::chrono_literals;

constexpr size_t kMaxConnections = 512;
constexpr int kMaxHeaderBytes = 64 << 10;
constexpr size_t kReadBytes = 64 << 10;
constexpr auto kIdleTime = 120s;    // Between requests.
constexpr auto kRequestTime = 60s;  // From a request's first byte to its last.
constexpr auto kLingerTime = 2s;

// Beast's SyncReadStream over a Socket. Asio's own blocking reads cannot time out.
struct Reader {
  template <typename Buffers>
  size_t read_some(const Buffers& buffers, beast::error_code& error) {
    const asio::mutable_buffer buffer = *asio::buffer_sequence_begin(buffers);
    const size_t bytes = socket.Read({static_cast<char*>(buffer.data()), buffer.size()}, deadline);
    error = bytes > 0 ? beast::error_code() : asio::error::eof;
    return bytes;
  }
  template <typename Buffers>
  size_t read_some(const Buffers& buffers);  // The concept wants it declared.

  Socket& socket;
  Socket::Deadline deadline;
};

// Beast's SyncWriteStream over a Socket. Each call leaves as one packet where it fits.
struct Writer {
  template <typename Buffers>
  size_t write_some(const Buffers& buffers, beast::error_code& error) {
    std::string bytes(asio::buffer_size(buffers), '\0');
    asio::buffer_copy(asio::buffer(bytes), buffers);
    error = socket.Write(bytes) ? beast::error_code() : asio::error::broken_pipe;
    return error ? 0 : bytes.size();
  }
  template <typename Buffers>
  size_t write_some(const Buffers& buffers);  // The concept wants it declared.

  Socket& socket;
};

class Reply final : public HttpReply {
 public:
  // A reply after which the connection closes.
  explicit Reply(Socket& socket) : writer_{socket} {}
  Reply(Socket& socket, const http::request<http::string_body>& request)
      : writer_{socket},
        version_(request.version()),
        keep_alive_(request.keep_alive()),
        header_only_(request.method() == http::verb::head) {}

  void Send(int status, std::string json) override {
    Response response = NewResponse(status, "application/json");
    response.content_length(json.size());
    if (!header_only_) response.body() = std::move(json);
    Serializer serializer(response);
    http::write(writer_, serializer, error_);
  }

  void StartEvents() override {
    // HTTP/1.0 has no chunks, so there the end of the connection ends the stream.
    chunked_ = version_ >= 11;
    keep_alive_ = keep_alive_ && chunked_;
    Response response = NewResponse(200, "text/event-stream");
    response.set(http::field::cache_control, "no-cache");
    response.set("X-Accel-Buffering", "no");  // Or nginx would hold tokens back.
    response.chunked(chunked_);
    Serializer serializer(response);
    http::write_header(writer_, serializer, error_);
  }

  void Write(std::string_view events) override {
    if (error_ || events.empty()) return;
    const asio::const_buffer buffer(events.data(), events.size());
    chunked_ ? writer_.write_some(http::make_chunk(buffer), error_)
             : writer_.write_some(buffer, error_);
  }

  bool ClientLeft() override { return error_ || writer_.socket.PeerClosed(); }

  // Returns whether the connection can carry another request.
  bool Finish() {
    if (chunked_ && !error_) writer_.write_some(http::make_chunk_last(), error_);
    return keep_alive_ && !error_;
  }

 private:
  using Response = http::response<http::string_body>;
  using Serializer = http::response_serializer<http::string_body>;

  Response NewResponse(int status, const char* content_type) const {
    Response response(static_cast<http::status>(status), version_);
    response.set(http::field::content_type, content_type);
    response.keep_alive(keep_alive_);
    return response;
  }

  Writer writer_;
  unsigned version_ = 11;
  bool keep_alive_ = false;
  bool header_only_ = false;
  bool chunked_ = false;
  beast::error_code error_;
};

class Connection {
 public:
  Connection(std::unique_ptr<Socket> socket, HttpHandler& handler)
      : socket_(std::move(socket)), handler_(handler) {
    buffer_.reserve(kReadBytes);  // Beast reads no more at a time than the buffer has room for.
  }

  void Serve() {
    while (buffer_.size() > 0 || socket_->WaitReadable(Socket::Clock::now() + kIdleTime)) {
      if (!ServeRequest()) break;
    }
    socket_->Linger(Socket::Clock::now() + kLingerTime);
  }

 private:
  using Parser = http::request_parser<http::string_body>;

  // Returns whether another request may follow.
  bool ServeRequest() {
    Reader reader{*socket_, Socket::Clock::now() + kRequestTime};
    Parser parser;
    if (const beast::error_code error = Read(reader, parser)) {
      Refuse(error, Socket::Clock::now() >= reader.deadline);
      return false;
    }
    http::request<http::string_body> request = parser.release();
    const std::string target(request.target());
    Reply reply(*socket_, request);
    handler_.Handle({.method = std::string(request.method_string()),
                     .path = target.substr(0, target.find('?')),
                     .body = std::move(request.body())},
                    reply);
    return reply.Finish();
  }

  beast::error_code Read(Reader& reader, Parser& parser) {
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxRequestBytes);
    beast::error_code error;
    http::read_header(reader, buffer_, parser, error);
    if (error) return error;
    if (beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      socket_->Write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    http::read(reader, buffer_, parser, error);
    return error;
  }

  void Refuse(const beast::error_code& error, bool late) {
    if (error == http::error::end_of_stream) return;
    Reply reply(*socket_);
    if (error == http::error::body_limit) {
      handler_.Refuse(413, absl::StrCat("the body exceeds ", kMaxRequestBytes, " bytes"), reply);
    } else if (error == http::error::header_limit) {
      handler_.Refuse(431, absl::StrCat("the header exceeds ", kMaxHeaderBytes, " bytes"), reply);
    } else if (late) {
      handler_.Refuse(
          408, absl::StrCat("the request took more than ", kRequestTime.count(), " s to arrive"),
          reply);
    } else {
      handler_.Refuse(400, "the request is not valid HTTP: " + error.message(), reply);
    }
  }

  std::unique_ptr<Socket> socket_;
  HttpHandler& handler_;
  beast::flat_buffer buffer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& address,
                                                              HttpHandler& handler) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Listener::Open(address, "--http"));
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(listener), handler));
}

HttpServer::HttpServer(std::unique_ptr<Listener> listener, HttpHandler& handler)
    : listener_(std::move(listener)),
      handler_(handler),
      acceptor_([this] { AcceptConnections(); }) {}

HttpServer::~HttpServer() {
  listener_->Stop();
  acceptor_.join();
}

void HttpServer::AcceptConnections() {
  std::list<std::future<void>> connections;  // Destroying one waits for its thread.
  while (std::unique_ptr<Socket> socket = listener_->Accept()) {
    connections.remove_if([](const std::future<void>& connection) {
      return connection.wait_for(0s) == std::future_status::ready;
    });
    if (connections.size() >= kMaxConnections) {
      Reply reply(*socket);
      handler_.Refuse(503, absl::StrCat("all ", kMaxConnections, " connections are in use"), reply);
      socket->Linger(Socket::Clock::now());
      continue;
    }
    try {
      connections.push_back(
          std::async(std::launch::async, [this, socket = std::move(socket)]() mutable {
            Connection(std::move(socket), handler_).Serve();
          }));
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // With no thread to be had this connection closes, and the others go on.
    }
  }
}

}  // namespace yoke
