#include "coordinator/api/http_server.h"

#include <poll.h>

#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/buffers_suffix.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http.hpp>
#include <chrono>
#include <future>
#include <limits>
#include <list>
#include <optional>
#include <sstream>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "coordinator/api/open_call.h"
#include "coordinator/memory/memory_guard.h"

namespace yoke {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using namespace std::chrono_literals;
using Parser = http::request_parser<http::string_body>;

// Each has a thread until its client has read the refusal. Any more are closed at once.
constexpr size_t kMostRefusedConnections = 64;
constexpr int kMaxHeaderBytes = 64 << 10;
constexpr size_t kReadBytes = 64 << 10;
constexpr auto kLingerTime = 2s;

// Blocking calls on a connection. Beast times out only asynchronous operations, so each stream has
// an io_context that its own thread runs while it waits.
class Stream {
 public:
  // Owns `socket`, unless it throws.
  explicit Stream(int socket) {
    buffer_.reserve(kReadBytes);  // Beast reads no more at a time than the buffer has room for.
    // The protocol matters only to calls that deal in addresses, and there are none here.
    stream_.socket().assign(asio::ip::tcp::v6(), socket);
  }

  // Makes every wait fail, for good. What needs no wait is still written. Any thread may call it.
  void Abort() {
    asio::post(io_, [this] { is_aborted_ = true; });
  }

  // Reads the header, or else the body. Fails with beast::error::timeout after `time`.
  beast::error_code Read(Parser& parser, std::chrono::milliseconds time) {
    // The stream's own timer would close the socket, before the client has been told why.
    stream_.expires_never();
    read_timer_.expires_after(time);
    read_timer_.async_wait([](const beast::error_code& /*error*/) {});
    parser.is_header_done()
        ? http::async_read(stream_, buffer_, parser, Completion{result_})
        : http::async_read_header(stream_, buffer_, parser, Completion{result_});
    const beast::error_code error = Await(read_timer_.expiry()).error;
    const bool is_late = error == asio::error::operation_aborted && !is_aborted_;
    return is_late ? beast::error::timeout : error;
  }

  // Returns whether any input is waiting, or comes within `time`.
  bool AwaitInput(std::chrono::milliseconds time) {
    if (buffer_.size() > 0) return true;
    stream_.expires_after(time);
    return ReadMore();
  }

  // Fails if the client has gone, or has taken nothing for `patience`.
  template <typename Buffers>
  bool Write(const Buffers& buffers, std::chrono::milliseconds patience) {
    const Unguarded unguarded;
    beast::buffers_suffix<std::vector<asio::const_buffer>> left(std::vector<asio::const_buffer>(
        asio::buffer_sequence_begin(buffers), asio::buffer_sequence_end(buffers)));
    while (beast::buffer_bytes(left) > 0) {
      stream_.expires_after(patience);
      stream_.async_write_some(left, Completion{result_});
      const Result result = Await();
      if (result.error) return false;
      left.consume(result.bytes);
    }
    return true;
  }

  // A read would not tell, if a further request has arrived before the end.
  bool PeerClosed() {
    pollfd watched = {stream_.socket().native_handle(), POLLRDHUP};
    return poll(&watched, 1, 0) > 0;
  }

  // Ends the output, drops what still arrives within `time`, and closes. Closing with input unread
  // would reset the connection, and the client could lose the answer.
  void Close(std::chrono::milliseconds time) {
    beast::error_code error;
    stream_.socket().shutdown(asio::socket_base::shutdown_send, error);
    stream_.expires_after(time);
    do {
      buffer_.clear();
    } while (!error && ReadMore() && !is_aborted_);
    stream_.close();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Result {
    beast::error_code error;
    size_t bytes = 0;
  };

  struct Completion {
    void operator()(const beast::error_code& error, size_t bytes) const { result = {error, bytes}; }
    std::optional<Result>& result;
  };

  Result Await(Clock::time_point deadline = Clock::time_point::max()) {
    io_.restart();
    while (!result_) {
      if (is_aborted_ || Clock::now() >= deadline) stream_.cancel();
      io_.run_one();
    }
    return *std::exchange(result_, std::nullopt);
  }

  bool ReadMore() {
    stream_.async_read_some(buffer_.prepare(kReadBytes), Completion{result_});
    const Result result = Await();
    buffer_.commit(result.bytes);
    return !result.error;
  }

  asio::io_context io_{1};
  beast::basic_stream<asio::ip::tcp, asio::io_context::executor_type> stream_{io_};
  asio::steady_timer read_timer_{io_};
  beast::flat_buffer buffer_;
  std::optional<Result> result_;
  bool is_aborted_ = false;
};

class Reply final : public HttpReply {
 public:
  // Unless KeepAliveFor is called, the connection closes after this reply.
  Reply(Stream& stream, std::chrono::milliseconds patience) : stream_(stream), patience_(patience) {
    head_.set("X-Content-Type-Options", "nosniff");
  }

  // For a request that has been read to its end.
  void KeepAliveFor(const Parser::value_type& request) {
    head_.version(request.version());
    keep_alive_ = request.keep_alive();
    header_only_ = request.method() == http::verb::head;
  }

  void SetHeader(const std::string& name, std::string_view value) override {
    head_.set(name, std::string(value));
  }

  void Send(int status, std::string_view body, const HttpHeaders& headers) override {
    if (status == 401) head_.set(http::field::www_authenticate, "Bearer");
    if (status == 429) head_.set(http::field::retry_after, "1");
    // OpenAI's and Anthropic's clients would repeat a request that has just crashed the workers.
    if (status == 500) head_.set("X-Should-Retry", "false");
    if (status != 204) head_.content_length(body.size());
    Begin(status, headers, header_only_ ? "" : body);
  }

  void Start(const HttpHeaders& headers) override {
    // HTTP/1.0 has no chunks, so there the end of the connection ends the body.
    chunked_ = head_.version() >= 11;
    keep_alive_ = keep_alive_ && chunked_;
    head_.chunked(chunked_);
    Begin(200, headers, "");
  }

  void Write(std::string_view text) override {
    if (text.empty()) return;
    chunked_ ? Put(http::make_chunk(asio::buffer(text))) : Put(asio::buffer(text));
  }

  void BreakOff() override { is_broken_ = true; }
  bool has_begun() const override { return has_begun_; }
  bool ClientLeft() override { return is_broken_ || stream_.PeerClosed(); }

  // Returns whether the connection can carry another request.
  bool Finish() {
    if (chunked_) Put(http::make_chunk_last());
    return keep_alive_ && !is_broken_;
  }

 private:
  void Begin(int status, const HttpHeaders& headers, std::string_view body) {
    const Unguarded unguarded;
    has_begun_ = true;
    head_.result(status);
    head_.keep_alive(keep_alive_);
    for (const auto& [name, value] : headers) head_.set(name, value);
    const std::string head = (std::ostringstream() << head_.base()).str();
    Put(std::array<asio::const_buffer, 2>{asio::buffer(head), asio::buffer(body)});
  }

  template <typename Buffers>
  void Put(const Buffers& buffers) {
    is_broken_ = is_broken_ || !stream_.Write(buffers, patience_);
  }

  Stream& stream_;
  const std::chrono::milliseconds patience_;
  http::response<http::empty_body> head_;
  bool keep_alive_ = false;
  bool header_only_ = false;
  bool chunked_ = false;
  bool has_begun_ = false;
  bool is_broken_ = false;
};

HttpRequest HeadOf(const Parser::value_type& message) {
  const std::string target(message.target());
  HttpRequest head{.method = std::string(message.method_string()),
                   .path = target.substr(0, target.find('?'))};
  for (const auto& field : message) {
    head.headers[absl::AsciiStrToLower(std::string(field.name_string()))] =
        std::string(field.value());
  }
  return head;
}

// One request and its reply.
class Exchange {
 public:
  Exchange(Stream& stream, HttpHandler& handler, const ServerOptions& options)
      : stream_(stream), handler_(handler), options_(options), reply_(stream, options.client_time) {
    parser_.header_limit(kMaxHeaderBytes);
    parser_.body_limit(std::numeric_limits<uint64_t>::max());  // Until the handler has admitted it.
  }

  // Returns whether another request may follow.
  bool Serve(std::atomic<int>& open_calls) {
    if (!Check(stream_.Read(parser_, options_.header_time))) return false;
    request_ = HeadOf(parser_.get());
    if (!handler_.Admit(request_, reply_) || !Check(ReadBody())) return false;
    request_.body = std::move(parser_.get().body());
    reply_.KeepAliveFor(parser_.get());
    const OpenCall call(open_calls);
    handler_.Handle(std::move(request_), reply_);
    return reply_.Finish();
  }

 private:
  beast::error_code ReadBody() {
    if (parser_.is_done()) return {};
    if (parser_.content_length().value_or(0) > kMaxRequestBytes) return http::error::body_limit;
    parser_.body_limit(kMaxRequestBytes);
    if (beast::iequals(parser_.get()[http::field::expect], "100-continue")) {
      constexpr std::string_view kContinue = "HTTP/1.1 100 Continue\r\n\r\n";
      stream_.Write(asio::buffer(kContinue), options_.client_time);
    }
    try {
      const MemoryGuard guard;
      return stream_.Read(parser_, options_.client_time);
    } catch (const std::bad_alloc&) {
      return http::error::bad_alloc;
    }
  }

  // Answers and returns false if a read has failed.
  bool Check(const beast::error_code& error) {
    const auto refuse = [&](int status, const auto&... reason) {
      handler_.Refuse(request_, status, absl::StrCat(reason...), reply_);
    };
    if (error == http::error::body_limit) {
      refuse(413, "the body exceeds ", kMaxRequestBytes, " bytes");
    } else if (error == http::error::header_limit) {
      refuse(431, "the header exceeds ", kMaxHeaderBytes, " bytes");
    } else if (error == http::error::bad_alloc) {
      refuse(503, kOutOfMemory);
    } else if (error == beast::error::timeout) {
      const bool is_body = parser_.is_header_done();
      const std::chrono::duration<double> time =
          is_body ? options_.client_time : options_.header_time;
      refuse(408, "the ", is_body ? "body" : "header", " took more than ", time.count(),
             " s to arrive");
    } else if (error.category() == make_error_code(http::error::bad_method).category() &&
               error != http::error::end_of_stream) {
      refuse(400, "the request is not valid HTTP: ", error.message());
    }
    return !error;
  }

  Stream& stream_;
  HttpHandler& handler_;
  const ServerOptions& options_;
  Parser parser_;
  HttpRequest request_;
  Reply reply_;
};

// Streams that each have a thread. Destroying it aborts them, and waits for the threads.
class Threads {
 public:
  Threads() = default;
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;
  ~Threads() {
    for (const Running& running : running_) {
      if (const auto stream = running.stream.lock()) stream->Abort();
    }
  }

  size_t Count() {
    running_.remove_if([](const Running& running) {
      return running.thread.wait_for(0s) == std::future_status::ready;
    });
    return running_.size();
  }

  // Runs use(*stream) on a new thread, and then closes the stream. Returns false if no thread can
  // be had.
  bool Start(const std::shared_ptr<Stream>& stream, std::function<void(Stream&)> use) {
    auto task = [stream = stream, use = std::move(use)]() mutable {
      const std::shared_ptr<Stream> own = std::move(stream);
      use(*own);
      own->Close(kLingerTime);
    };
    try {
      running_.push_back({stream, std::async(std::launch::async, std::move(task))});
    } catch (const std::system_error&) {
      return false;
    }
    return true;
  }

 private:
  struct Running {
    std::weak_ptr<Stream> stream;
    std::future<void> thread;
  };

  std::list<Running> running_;
};

}  // namespace

class HttpServer::Connections {
 public:
  Connections(HttpHandler& handler, ServerOptions options, std::atomic<int>& open_calls)
      : handler_(handler), options_(std::move(options)), open_calls_(open_calls) {}

  void Take(int socket) {
    std::shared_ptr<Stream> stream;
    try {
      stream = std::make_shared<Stream>(socket);
    } catch (const std::exception&) {  // Descriptors or memory have run out.
      close(socket);
      return;
    }
    if (std::cmp_less(served_.Count(), options_.max_connections)) {
      if (served_.Start(stream, [this](Stream& own) { Serve(own); })) return;
      Refuse(*stream, 503, kNoThread);
    } else {
      const auto refuse = [this](Stream& own) {
        Refuse(own, 429,
               absl::StrCat("all ", options_.max_connections,
                            " connections are in use (--max-connections)"));
      };
      if (refused_.Count() < kMostRefusedConnections && refused_.Start(stream, refuse)) return;
      refuse(*stream);
    }
    stream->Close(0ms);
  }

 private:
  // The first header's time runs from the start, so that a silent client soon frees its place.
  void Serve(Stream& stream) {
    while (Exchange(stream, handler_, options_).Serve(open_calls_) &&
           stream.AwaitInput(kIdleConnectionTime)) {
    }
  }

  // A new connection has room for so short an answer, so this does not wait.
  void Refuse(Stream& stream, int status, const std::string& reason) {
    Reply reply(stream, kLingerTime);
    handler_.Refuse({}, status, reason, reply);
  }

  HttpHandler& handler_;
  const ServerOptions options_;
  std::atomic<int>& open_calls_;
  Threads served_, refused_;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& address,
                                                              HttpHandler& handler,
                                                              const ServerOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Listener> listener, Listener::Open(address, "--http"));
  RETURN_IF_ERROR(options.access.CheckListener(listener->address(), "--http"));
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(listener), handler, options));
}

HttpServer::HttpServer(std::unique_ptr<Listener> listener, HttpHandler& handler,
                       const ServerOptions& options)
    : connections_(std::make_unique<Connections>(handler, options, open_calls_)),
      listener_(std::move(listener)) {
  listener_->Start([connections = connections_.get()](int socket) { connections->Take(socket); });
}

HttpServer::~HttpServer() = default;

}  // namespace yoke
