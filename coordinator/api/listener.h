// A listening TCP socket, for both servers.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/base/status.h"

namespace yoke {

struct HostAndPort {
  std::string host;  // Without brackets.
  int port = 0;
};

// Reads HOST:PORT or [IPV6]:PORT. The error names `option`.
absl::StatusOr<HostAndPort> SplitAddress(const std::string& address, const std::string& option);

class Listener {
 public:
  // Takes the descriptor of a non-blocking socket, and closes it whenever it is done.
  using Taker = std::function<void(int socket)>;

  // `address` is HOST:PORT or [IPV6]:PORT, where port 0 picks a free one. Errors name `option`.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& address,
                                                        const std::string& option);
  // Waits for a running `take` to return.
  virtual ~Listener() = default;

  // In numbers, with the port that was picked.
  virtual const std::string& address() const = 0;

  // From now on, a thread of the listener's passes each new connection to `take`. Call it once.
  virtual void Start(Taker take) = 0;
};

}  // namespace yoke
