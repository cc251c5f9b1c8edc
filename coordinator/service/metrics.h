// What the service has done, for Prometheus.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "proto/inference.pb.h"

namespace yoke {

// Any thread may call any method.
class Metrics {
 public:
  using Seconds = std::chrono::duration<double>;
  enum class Outcome : uint8_t { kFinished, kCancelled, kFailed, kRefused };

  Metrics();
  ~Metrics();

  void NoteFirstToken(Seconds since_submission);
  void NoteNextToken(Seconds since_last);
  void NoteRefusal();
  void NoteEnd(Outcome outcome, Seconds since_submission);

  // These and the figures of `status`, in Prometheus's text format.
  std::string Render(const v1::StatusResponse& status) const;

 private:
  struct Instruments;
  std::unique_ptr<Instruments> instruments_;
};

}  // namespace yoke
