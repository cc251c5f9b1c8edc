#include "coordinator/cli/console.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <mutex>
#include <set>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/base/status.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;

constexpr int kBarWidth = 20;
constexpr int kStopCheckMilliseconds = 50;
constexpr char kEraseLine[] = "\r\033[K";

struct ProgressDisplay {
  std::mutex mutex;
  bool bar_shown = false;
  std::string activity;
  std::chrono::steady_clock::time_point last_shown;
} display;

std::string SafeFor(FILE* stream, std::string_view text) {
  if (isatty(fileno(stream)) == 0) return std::string(text);
  std::string safe;
  while (!text.empty()) {
    const Utf8Character character = FirstCharacter(text);
    const char32_t code = character.code;
    const bool control = code < 0x20 || (code >= 0x7F && code < 0xA0);
    if (!control || code == '\n' || code == '\t') AppendUtf8(code, safe);
    text.remove_prefix(character.size);
  }
  return safe;
}

double Share(const v1::Progress& progress) {
  if (progress.total_bytes() <= 0) return 0;
  return std::clamp(
      static_cast<double>(progress.done_bytes()) / static_cast<double>(progress.total_bytes()), 0.0,
      1.0);
}

// Stop signals are blocked and interrupt nothing, so this must not sleep in `write` behind a reader
// that has stalled. A pipe that polls as writable has room for PIPE_BUF bytes.
absl::Status WriteAll(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    if (pollfd watched = {descriptor, POLLOUT}; poll(&watched, 1, kStopCheckMilliseconds) == 0) {
      RETURN_IF_ERROR(CheckForStop());
      continue;
    }
    const ssize_t written =
        write(descriptor, bytes.data(), std::min<size_t>(bytes.size(), PIPE_BUF));
    if (written >= 0) {
      bytes.remove_prefix(static_cast<size_t>(written));
    } else if (errno == EPIPE) {
      // A reader such as `head` has seen enough, which is a way to ask for a stop.
      return absl::CancelledError("the output was closed");
    } else if (errno != EAGAIN && errno != EINTR) {
      return absl::DataLossError("cannot write the output: " +
                                 std::generic_category().message(errno));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> ReadStandardInput() {
  constexpr size_t kMaxBytes = 16 << 20;
  std::string text;
  while (text.size() <= kMaxBytes) {
    RETURN_IF_ERROR(CheckForStop());
    pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    if (poll(&input, 1, kStopCheckMilliseconds) <= 0) continue;
    char buffer[1 << 16];
    const ssize_t count = read(STDIN_FILENO, buffer, sizeof(buffer));
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot read the standard input");
    if (count == 0) return text;
    text.append(buffer, count);
  }
  return absl::InvalidArgumentError("the standard input has more than 16 MiB");
}

absl::Status Print(std::string_view text) { return WriteAll(STDOUT_FILENO, SafeFor(stdout, text)); }

absl::Status PrintJson(const google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const std::string json, ToJson(message));
  return Print(json);
}

void Log(std::string_view text) {
  ClearProgress();
  std::string lines;
  for (const auto line : absl::StrSplit(SafeFor(stderr, text), '\n', absl::SkipEmpty())) {
    absl::StrAppend(&lines, "yoke: ", line, "\n");
  }
  WriteAll(STDERR_FILENO, lines).IgnoreError();
}

void Warn(const std::string& text) {
  static std::mutex mutex;
  static std::set<std::string> logged;
  const std::lock_guard lock(mutex);
  if (logged.insert(text).second) Log("warning: " + text);
}

void ShowProgress(const v1::Progress& progress) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto now = std::chrono::steady_clock::now();
  {
    const std::lock_guard lock(display.mutex);
    if (progress.activity() == display.activity &&
        now - display.last_shown < (terminal ? 100ms : 5s)) {
      return;
    }
    display.activity = progress.activity();
    display.last_shown = now;
    if (terminal) {
      const std::string bar(static_cast<size_t>(Share(progress) * kBarWidth), '#');
      // Wrapping is off while it is drawn, since only one row can be erased.
      absl::FPrintF(stderr, "%s\033[?7l[%-*s] %s\033[?7h", kEraseLine, kBarWidth, bar,
                    SafeFor(stderr, DescribeProgress(progress)));
      display.bar_shown = true;
      return;
    }
  }
  Log(DescribeProgress(progress));
}

void ClearProgress() {
  const std::lock_guard lock(display.mutex);
  if (display.bar_shown) std::fputs(kEraseLine, stderr);
  display.bar_shown = false;
}

std::string DescribeProgress(const v1::Progress& progress) {
  if (progress.total_bytes() <= 0) return progress.activity();
  const bool large = progress.total_bytes() >= 1'000'000'000;
  const double unit = large ? 1e9 : 1e6;
  return absl::StrFormat("%s: %.1f of %.1f %s (%.0f%%)", progress.activity(),
                         static_cast<double>(progress.done_bytes()) / unit,
                         static_cast<double>(progress.total_bytes()) / unit, large ? "GB" : "MB",
                         100 * Share(progress));
}

absl::Status ReplyPrinter::Add(const v1::GenerateResponse& response) {
  end_ = Clock::now();
  if (!first_) {
    first_ = end_;
    first_tokens_ = response.token_ids_size();
  }
  last_ = response;
  text_ += response.text();
  if (!response.reasoning().empty()) ShowReasoning(response.reasoning());
  if (!response.text().empty()) EndReasoning();
  return Print(response.text());
}

void ReplyPrinter::ShowReasoning(const std::string& reasoning) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const std::string safe = SafeFor(stderr, reasoning);
  WriteAll(STDERR_FILENO, terminal ? "\033[2m" + safe + "\033[0m" : safe).IgnoreError();
  in_reasoning_ = true;
}

void ReplyPrinter::EndReasoning() {
  if (in_reasoning_) WriteAll(STDERR_FILENO, "\n\n").IgnoreError();
  in_reasoning_ = false;
}

absl::Status ReplyPrinter::Finish() {
  EndReasoning();
  return !first_ || text_.ends_with('\n') ? absl::OkStatus() : Print("\n");
}

std::string ReplyPrinter::Summary() const {
  using Seconds = std::chrono::duration<double>;
  const Clock::time_point first = first_.value_or(end_);
  const v1::Usage& usage = last_.usage();
  std::string summary =
      absl::StrFormat("prompt: %d tokens in %.2f s; reply: %d tokens", usage.prompt_tokens(),
                      Seconds(first - start_).count(), usage.completion_tokens());
  if (const int timed = usage.completion_tokens() - first_tokens_; timed > 0) {
    absl::StrAppendFormat(&summary, " at %.1f tokens/s", timed / Seconds(end_ - first).count());
  }
  if (last_.finish_reason() == v1::FINISH_REASON_LENGTH) summary += ", cut off at the length limit";
  return summary;
}

}  // namespace yoke
