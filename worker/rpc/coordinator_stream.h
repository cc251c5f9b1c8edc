// A worker's end of its stream.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "proto/worker.pb.h"

namespace yoke {

class CoordinatorStream {
 public:
  // Connects and says Hello. If that fails, the stream has simply ended.
  static std::unique_ptr<CoordinatorStream> Open(const std::string& address, int rank);

  virtual ~CoordinatorStream() = default;

  // Blocks, and returns none once the stream has ended. One thread may call it.
  virtual std::optional<internal::Command> Read() = 0;

  // Any thread may call it. Does nothing once the stream has ended.
  virtual void Write(const internal::WorkerMessage& message) = 0;
};

}  // namespace yoke
