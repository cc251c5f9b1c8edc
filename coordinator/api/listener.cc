#include "coordinator/api/listener.h"

#include <algorithm>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <chrono>
#include <new>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace yoke {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr std::chrono::milliseconds kRetryTime(10);

class AsioListener final : public Listener {
 public:
  // Throws boost::system::system_error.
  AsioListener(const std::string& host, int port) {
    const auto found =
        tcp::resolver(io_).resolve(host, std::to_string(port), tcp::resolver::numeric_service);
    // "localhost" also names ::1, which many containers lack and many clients do not try.
    const auto ipv4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
      return entry.endpoint().address().is_v4();
    });
    const tcp::endpoint endpoint = *(ipv4 != found.end() ? ipv4 : found.begin());
    acceptor_.open(endpoint.protocol());
    acceptor_.set_option(tcp::acceptor::reuse_address(true));
    if (endpoint.address().is_v6()) acceptor_.set_option(asio::ip::v6_only(false));
    acceptor_.bind(endpoint);
    acceptor_.listen();
    acceptor_.non_blocking(true);
    address_ = absl::StrFormat("%s", absl::FormatStreamed(acceptor_.local_endpoint()));
  }

  ~AsioListener() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  const std::string& address() const override { return address_; }

  void Start(Taker take) override {
    take_ = std::move(take);
    thread_ = std::thread([this] {
      // When descriptors or memory run out, connections stay queued until there are some again.
      while (!io_.stopped()) {
        try {
          if (!AcceptOne()) std::this_thread::sleep_for(kRetryTime);
        } catch (const std::bad_alloc&) {
          std::this_thread::sleep_for(kRetryTime);
        }
      }
    });
  }

 private:
  bool AcceptOne() {
    error_code error;
    tcp::socket socket = acceptor_.accept(error);
    if (error == asio::error::would_block) {
      acceptor_.async_wait(tcp::acceptor::wait_read, [](const error_code& /*error*/) {});
      return io_.run_one() > 0;
    }
    if (!error) socket.set_option(tcp::no_delay(true), error);
    if (!error) socket.native_non_blocking(true, error);
    if (!error) take_(socket.release());
    return !error;
  }

  asio::io_context io_{1};
  // Without it, `io_` would count as stopped between two connections.
  asio::executor_work_guard<asio::io_context::executor_type> work_{io_.get_executor()};
  tcp::acceptor acceptor_{io_};
  std::string address_;
  Taker take_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<HostAndPort> SplitAddress(const std::string& address, const std::string& option) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  int port = -1;
  if (colon == std::string::npos || host.empty() ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s needs HOST:PORT with a port from 0 to 65535, but got \"%s\"", option, address));
  }
  return HostAndPort{host, port};
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address,
                                                         const std::string& option) {
  ASSIGN_OR_RETURN(const HostAndPort parts, SplitAddress(address, option));
  try {
    return std::make_unique<AsioListener>(parts.host, parts.port);
  } catch (const boost::system::system_error& error) {
    const bool is_taken = error.code() == asio::error::address_in_use;
    return absl::UnavailableError(
        absl::StrFormat("cannot listen on %s: %s; choose another address with %s", address,
                        is_taken ? "the port is already in use" : error.code().message(), option));
  }
}

}  // namespace yoke
