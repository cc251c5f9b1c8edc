// Counts the calls that a server is answering.
#pragma once

#include <atomic>

namespace yoke {

// Counts one call while it lives.
class OpenCall {
 public:
  explicit OpenCall(std::atomic<int>& count) : count_(count), others_(count++) {}
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall() { --count_; }

  // The calls that were open when this one began.
  int others() const { return others_; }

 private:
  std::atomic<int>& count_;
  const int others_;
};

}  // namespace yoke
