// The coordinator's end of the workers' streams.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "common/base/status.h"
#include "common/program/tensor_view.h"
#include "proto/worker.pb.h"

namespace yoke {

// Listens on a Unix socket in a private folder, which it removes once every rank has connected.
class RankServer {
 public:
  // Gets a rank's messages in order, Hello first, and then none when its stream ends. Each rank's
  // calls come from a thread of its own.
  using Receiver = std::function<void(int rank, std::optional<internal::WorkerMessage>)>;

  static absl::StatusOr<std::unique_ptr<RankServer>> Start(Interval ranks, Receiver receiver);

  virtual ~RankServer() = default;  // Closes.

  // What workers connect to.
  virtual std::string address() const = 0;

  // Never blocks, even if the rank has not connected yet or has stopped reading. Any thread may
  // call it.
  virtual void Send(int rank, std::shared_ptr<const internal::Command> command) = 0;

  // Ends the streams, and returns when the receiver will not be called again.
  virtual void Close() = 0;
};

}  // namespace yoke
