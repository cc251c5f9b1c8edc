#include "coordinator/api/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;
using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

void SetOption(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof value);
}

absl::StatusOr<AddressList> Resolve(const std::string& address, const std::string& option) {
  const size_t colon = address.rfind(':');
  std::string host = address.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  int port = -1;
  if (colon == std::string::npos || host.empty() ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s needs HOST:PORT with a port from 0 to 65535, but got \"%s\"", option, address));
  }
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found)) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot listen on %s (%s): %s", address, option, gai_strerror(error)));
  }
  return AddressList(found, freeaddrinfo);
}

std::string BoundAddress(int socket) {
  sockaddr_storage storage = {};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  YOKE_CHECK(getsockname(socket, address, &size) == 0);
  YOKE_CHECK(getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                         NI_NUMERICHOST | NI_NUMERICSERV) == 0);
  return storage.ss_family == AF_INET6 ? absl::StrFormat("[%s]:%s", host.data(), port.data())
                                       : absl::StrFormat("%s:%s", host.data(), port.data());
}

absl::Status CannotListen(const std::string& address, const std::string& option, int error) {
  const std::string reason =
      error == EADDRINUSE ? "the port is already in use" : std::generic_category().message(error);
  return absl::UnavailableError(absl::StrFormat(
      "cannot listen on %s: %s; choose another address with %s", address, reason, option));
}

}  // namespace

Socket::Socket(FileDescriptor connection, int stop_event)
    : connection_(std::move(connection)), stop_event_(stop_event) {}

bool Socket::Wait(int16_t events, Deadline deadline) {
  std::array<pollfd, 2> watched = {{{connection_.get(), events}, {stop_event_, POLLIN}}};
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (left <= 0ms) return false;
    const int ready = poll(watched.data(), watched.size(), static_cast<int>(left.count()));
    if (ready > 0) return watched[1].revents == 0;
    if (ready < 0 && errno != EINTR) return false;
  }
}

bool Socket::WaitReadable(Deadline deadline) { return Wait(POLLIN, deadline); }

size_t Socket::Read(std::span<char> buffer, Deadline deadline) {
  while (WaitReadable(deadline)) {
    const ssize_t bytes = recv(connection_.get(), buffer.data(), buffer.size(), 0);
    if (bytes >= 0) return static_cast<size_t>(bytes);
    if (errno != EAGAIN) break;
  }
  return 0;
}

bool Socket::Write(std::string_view bytes, std::chrono::milliseconds patience) {
  while (!bytes.empty()) {
    const ssize_t sent = send(connection_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(static_cast<size_t>(sent));
    } else if (errno != EAGAIN || !Wait(POLLOUT, Clock::now() + patience)) {
      return false;
    }
  }
  return true;
}

bool Socket::PeerClosed() {
  pollfd watched = {connection_.get(), POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

void Socket::Linger(Deadline deadline) {
  shutdown(connection_.get(), SHUT_WR);
  std::array<char, 16 << 10> dropped;
  recv(connection_.get(), dropped.data(), dropped.size(), 0);
  while (Read(dropped, deadline) > 0) {
  }
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(const std::string& address,
                                                         const std::string& option) {
  ASSIGN_OR_RETURN(const AddressList found, Resolve(address, option));
  // "localhost" also names ::1, which many containers lack and many clients do not try.
  const addrinfo* chosen = found.get();
  while (chosen != nullptr && chosen->ai_family != AF_INET) chosen = chosen->ai_next;
  if (chosen == nullptr) chosen = found.get();

  std::unique_ptr<Listener> listener(new Listener);
  listener->stop_event_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (listener->stop_event_.get() < 0) return CannotListen(address, option, errno);
  const int descriptor = socket(chosen->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (descriptor < 0) return CannotListen(address, option, errno);
  listener->socket_ = FileDescriptor(descriptor);
  SetOption(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
  if (chosen->ai_family == AF_INET6) SetOption(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(descriptor, chosen->ai_addr, chosen->ai_addrlen) != 0 ||
      listen(descriptor, SOMAXCONN) != 0) {
    return CannotListen(address, option, errno);
  }
  listener->address_ = BoundAddress(descriptor);
  return listener;
}

std::unique_ptr<Socket> Listener::Accept() {
  FileDescriptor connection(AcceptDescriptor());
  if (connection.get() < 0) return nullptr;
  return std::make_unique<Socket>(std::move(connection), stop_event_.get());
}

int Listener::AcceptDescriptor() {
  while (true) {
    std::array<pollfd, 2> watched = {{{socket_.get(), POLLIN}, {stop_event_.get(), POLLIN}}};
    poll(watched.data(), watched.size(), -1);
    if (watched[1].revents != 0) return -1;
    const int accepted = accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (accepted >= 0) {
      SetOption(accepted, IPPROTO_TCP, TCP_NODELAY, 1);
      return accepted;
    }
    // Out of descriptors, the connection stays queued and poll would return at once.
    if (errno != EAGAIN) std::this_thread::sleep_for(10ms);
  }
}

void Listener::Stop() { eventfd_write(stop_event_.get(), 1); }

}  // namespace yoke
