// Blocking TCP sockets whose every wait has a deadline and can be aborted.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/file_descriptor.h"
#include "common/status.h"

namespace yoke {

// An accepted connection, for one thread. It must not outlive its Listener.
class Socket {
 public:
  using Clock = std::chrono::steady_clock;
  using Deadline = Clock::time_point;

  // Every wait ends once `stop_event` is readable.
  Socket(FileDescriptor connection, int stop_event);

  // Whether Read would return at once. False at the deadline.
  bool WaitReadable(Deadline deadline);
  // Returns the number of bytes read, which is 0 at the end, the deadline or an error.
  size_t Read(std::span<char> buffer, Deadline deadline);
  // Fails if the peer has gone, or has taken nothing for `patience`.
  bool Write(std::string_view bytes, std::chrono::milliseconds patience = std::chrono::minutes(1));
  // Does not block.
  bool PeerClosed();
  // Ends the output and drops what still arrives. Closing with input unread would reset the
  // connection, and the peer could lose the answer.
  void Linger(Deadline deadline);

 private:
  bool Wait(int16_t events, Deadline deadline);

  FileDescriptor connection_;
  int stop_event_;
};

class Listener {
 public:
  // `address` is HOST:PORT or [IPV6]:PORT, where port 0 picks a free one. Errors name `option`.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address,
                                                        const std::string& option);

  // In numbers, with the port that was picked.
  const std::string& address() const { return address_; }

  // Waits for a connection. Returns null after Stop.
  std::unique_ptr<Socket> Accept();
  // The same, as a non-blocking descriptor that the caller must close. Negative after Stop.
  int AcceptDescriptor();
  // Ends the waits of Accept and of every accepted socket, for good. Any thread may call it.
  void Stop();

 private:
  Listener() = default;

  FileDescriptor socket_;
  FileDescriptor stop_event_;
  std::string address_;
};

}  // namespace yoke
