// What the commands print. On a terminal, control characters in a model's or a user's text are
// dropped, so that text cannot act as a command.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "common/base/status.h"
#include "coordinator/service/proto_json.h"
#include "proto/inference.pb.h"

namespace yoke {

// Writes to stdout at once. Returns Cancelled if the reader has gone, or if a stop signal comes
// while it waits for the reader.
absl::Status Print(std::string_view text);
absl::Status PrintJson(const google::protobuf::Message& message);

// All of stdin, up to the size of a request. Returns Cancelled if a stop signal comes first.
absl::StatusOr<std::string> ReadStandardInput();

// Any thread may call these, which write to stderr.

// Each line of `text`, after the program's name.
void Log(std::string_view text);
// Logs a warning, unless it has been logged before.
void Warn(const std::string& text);
// A bar on a terminal, which the next line replaces. Elsewhere, a line every few seconds.
void ShowProgress(const v1::Progress& progress);
void ClearProgress();

// As in "loading weights: 1.2 of 18.6 GB (6%)".
std::string DescribeProgress(const v1::Progress& progress);

// Prints one reply as it arrives, and times it. The reasoning goes to stderr, dimmed in a terminal.
class ReplyPrinter {
 public:
  absl::Status Add(const v1::GenerateResponse& response);
  // Ends the line, so that even an empty reply takes one.
  absl::Status Finish();

  const std::string& text() const { return text_; }
  // The token counts and speeds of a complete reply.
  std::string Summary() const;

 private:
  using Clock = std::chrono::steady_clock;

  void ShowReasoning(const std::string& reasoning);
  void EndReasoning();

  bool in_reasoning_ = false;
  std::string text_;
  v1::GenerateResponse last_;
  int first_tokens_ = 0;
  Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> first_;
  Clock::time_point end_;
};

}  // namespace yoke
