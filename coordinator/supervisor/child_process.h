// A program that this process runs.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace yoke {

// Where a child finds Launch::shared_fd. Launch::second_fd is the next.
inline constexpr int kInheritedFd = 3;

struct Launch {
  std::vector<std::string> arguments;              // The program's path first.
  std::map<std::string, std::string> environment;  // Changes to this process's.
  int shared_fd = -1;
  int second_fd = -1;  // Optional. It must not be kInheritedFd.
};

// The child has a process group of its own, so Ctrl-C does not reach it. It reads nothing, writes
// to this process's standard error, and inherits no other descriptor and no signal's settings.
class ChildProcess {
 public:
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(const Launch& launch);

  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  // Kills and reaps. Gives up after a few seconds on a process that is stuck in a driver.
  ~ChildProcess();

  int pid() const { return pid_; }

  // Reaps the child if it has ended, and says how, as in "exited with status 1".
  const std::optional<std::string>& Poll();

  // Whether Poll has found it ended by a signal that only another process, or the kernel's search
  // for RAM, would send.
  bool was_killed() const { return was_killed_; }

  void Kill();
  void AwaitExit(std::chrono::milliseconds timeout);

 private:
  explicit ChildProcess(int pid) : pid_(pid) {}

  const int pid_;
  std::optional<std::string> ending_;
  bool was_killed_ = false;
};

}  // namespace yoke
