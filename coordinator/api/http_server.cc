#include "coordinator/api/http_server.h"

#include <boost/beast/core/buffers_cat.hpp>
#include <boost/beast/core/buffers_range.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
#include <chrono>
#include <future>
#include <list>
#include <new>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "coordinator/api/open_call.h"

namespace yoke {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using namespace std::chrono_literals;

// Each has a thread until its client has read the refusal. Any more are closed at once.
constexpr size_t kMostRefusedConnections = 64;
constexpr int kMaxHeaderBytes = 64 << 10;
constexpr size_t kReadBytes = 64 << 10;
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
    error = socket.Write(bytes, patience) ? beast::error_code() : asio::error::broken_pipe;
    return error ? 0 : bytes.size();
  }
  template <typename Buffers>
  size_t write_some(const Buffers& buffers);  // The concept wants it declared.

  Socket& socket;
  std::chrono::milliseconds patience;
};

class Reply final : public HttpReply {
 public:
  // A reply after which the connection closes.
  explicit Reply(Writer writer) : writer_(writer) {}
  Reply(Writer writer, const http::request<http::string_body>& request)
      : writer_(writer),
        version_(request.version()),
        keep_alive_(request.keep_alive()),
        header_only_(request.method() == http::verb::head) {}

  void Send(int status, std::string body, const HttpHeaders& headers) override {
    Response response = NewResponse(status);
    for (const auto& [name, value] : headers) response.set(name, value);
    if (status == 401) response.set(http::field::www_authenticate, "Bearer");
    if (status == 429) response.set(http::field::retry_after, "1");
    // OpenAI's and Anthropic's clients would repeat a request that has just crashed the workers.
    if (status == 500) response.set("X-Should-Retry", "false");
    response.content_length(body.size());
    if (!header_only_) response.body() = std::move(body);
    Serializer serializer(response);
    http::write(writer_, serializer, error_);
  }

  void StartEvents() override {
    // HTTP/1.0 has no chunks, so there the end of the connection ends the stream.
    chunked_ = version_ >= 11;
    keep_alive_ = keep_alive_ && chunked_;
    Response response = NewResponse(200);
    response.set(http::field::content_type, "text/event-stream");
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

  bool has_begun() const { return has_begun_; }

  // Returns whether the connection can carry another request.
  bool Finish() {
    if (chunked_ && !error_) writer_.write_some(http::make_chunk_last(), error_);
    return keep_alive_ && !error_;
  }

 private:
  using Response = http::response<http::string_body>;
  using Serializer = http::response_serializer<http::string_body>;

  Response NewResponse(int status) {
    has_begun_ = true;
    Response response(static_cast<http::status>(status), version_);
    response.set("X-Content-Type-Options", "nosniff");
    response.keep_alive(keep_alive_);
    return response;
  }

  Writer writer_;
  unsigned version_ = 11;
  bool keep_alive_ = false;
  bool header_only_ = false;
  bool chunked_ = false;
  bool has_begun_ = false;
  beast::error_code error_;
};

HttpRequest HeadOf(const http::request<http::string_body>& message) {
  const std::string target(message.target());
  HttpRequest head{.method = std::string(message.method_string()),
                   .path = target.substr(0, target.find('?'))};
  for (const auto& field : message) {
    head.headers[absl::AsciiStrToLower(std::string(field.name_string()))] =
        std::string(field.value());
  }
  return head;
}

class Connection {
 public:
  Connection(Socket& socket, HttpHandler& handler, const ServerOptions& options,
             std::atomic<int>& open_calls)
      : socket_(socket), handler_(handler), options_(options), open_calls_(open_calls) {
    buffer_.reserve(kReadBytes);  // Beast reads no more at a time than the buffer has room for.
  }

  // The first header's time runs from the start, so that a silent client soon frees its place.
  void Serve() {
    while (ServeRequest() && (buffer_.size() > 0 ||
                              socket_.WaitReadable(Socket::Clock::now() + kIdleConnectionTime))) {
    }
  }

 private:
  using Parser = http::request_parser<http::string_body>;

  // Returns whether another request may follow.
  bool ServeRequest() {
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxRequestBytes);
    if (!ReadPart(parser)) return false;
    HttpRequest request = HeadOf(parser.get());
    Reply refusal(writer());
    if (!handler_.Admit(request, refusal)) return false;
    if (beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      socket_.Write("HTTP/1.1 100 Continue\r\n\r\n", options_.client_time);
    }

    Reply reply(writer(), parser.get());
    try {
      if (!ReadPart(parser)) return false;
      request.body = std::move(parser.get().body());
      const OpenCall call(open_calls_);
      handler_.Handle(request, reply);
      return reply.Finish();
    } catch (const std::bad_alloc&) {
      if (!reply.has_begun()) handler_.Refuse(503, kOutOfMemory, refusal);
      return false;
    }
  }

  // Reads the header, or else the body. Answers and returns false if that fails.
  bool ReadPart(Parser& parser) {
    const bool is_body = parser.is_header_done();
    const std::chrono::milliseconds time = is_body ? options_.client_time : options_.header_time;
    Reader reader{socket_, Socket::Clock::now() + time};
    beast::error_code error;
    is_body ? http::read(reader, buffer_, parser, error)
            : http::read_header(reader, buffer_, parser, error);
    if (!error) return true;

    Reply reply(writer());
    if (error == http::error::body_limit) {
      handler_.Refuse(413, absl::StrCat("the body exceeds ", kMaxRequestBytes, " bytes"), reply);
    } else if (error == http::error::header_limit) {
      handler_.Refuse(431, absl::StrCat("the header exceeds ", kMaxHeaderBytes, " bytes"), reply);
    } else if (Socket::Clock::now() >= reader.deadline) {
      handler_.Refuse(408,
                      absl::StrCat("the ", is_body ? "body" : "header", " took more than ",
                                   std::chrono::duration<double>(time).count(), " s to arrive"),
                      reply);
    } else if (error != http::error::end_of_stream) {
      handler_.Refuse(400, "the request is not valid HTTP: " + error.message(), reply);
    }
    return false;
  }

  Writer writer() { return {socket_, options_.client_time}; }

  Socket& socket_;
  HttpHandler& handler_;
  const ServerOptions& options_;
  std::atomic<int>& open_calls_;
  beast::flat_buffer buffer_;
};

// Destroying it waits for them.
class Threads {
 public:
  size_t Count() {
    running_.remove_if([](const std::future<void>& thread) {
      return thread.wait_for(0s) == std::future_status::ready;
    });
    return running_.size();
  }

  // Runs use(*socket) on a new thread, and then closes the socket.
  void Start(std::unique_ptr<Socket> socket, std::function<void(Socket&)> use) {
    auto task = [socket = std::move(socket), use = std::move(use)]() mutable {
      const std::unique_ptr<Socket> own = std::move(socket);
      use(*own);
      own->Linger(Socket::Clock::now() + kLingerTime);
    };
    try {
      running_.push_back(std::async(std::launch::async, std::move(task)));
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // With no thread to be had this connection closes, and the others go on.
    }
  }

 private:
  std::list<std::future<void>> running_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& address,
                                                              HttpHandler& handler,
                                                              const ServerOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Listener::Open(address, "--http"));
  RETURN_IF_ERROR(options.access.CheckListener(listener->address(), "--http"));
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(listener), handler, options));
}

HttpServer::HttpServer(std::unique_ptr<Listener> listener, HttpHandler& handler,
                       ServerOptions options)
    : listener_(std::move(listener)),
      handler_(handler),
      options_(std::move(options)),
      acceptor_([this] { AcceptConnections(); }) {}

HttpServer::~HttpServer() {
  listener_->Stop();
  acceptor_.join();
}

void HttpServer::AcceptConnections() {
  const auto serve = [this](Socket& socket) {
    Connection(socket, handler_, options_, open_calls_).Serve();
  };
  const auto refuse = [this](Socket& socket) {
    Reply reply({socket, 0ms});
    handler_.Refuse(429,
                    absl::StrCat("all ", options_.max_connections,
                                 " connections are in use (--max-connections)"),
                    reply);
  };
  Threads served, refused;
  while (std::unique_ptr<Socket> socket = listener_->Accept()) {
    if (std::cmp_less(served.Count(), options_.max_connections)) {
      served.Start(std::move(socket), serve);
    } else if (refused.Count() < kMostRefusedConnections) {
      refused.Start(std::move(socket), refuse);
    } else {
      refuse(*socket);
      socket->Linger(Socket::Clock::now());
    }
  }
}

}  // namespace yoke
