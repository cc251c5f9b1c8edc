#include "coordinator/api/delivery.h"

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "common/base/arithmetic.h"
#include "coordinator/memory/memory_guard.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

// How long a stream may be silent.
constexpr std::chrono::seconds kIdleInterval(2);
// A body up to this size is sent whole, so its status can tell of any failure.
constexpr size_t kMostWholeBytes = 4 * kMib;
// What is gathered for one write.
constexpr size_t kChunkBytes = 64 << 10;
// While finished choices of this size wait for an earlier one, no further choice starts.
constexpr int64_t kMostHeldBytes = 8 * kMib;

absl::Status CheckClient(HttpReply& reply) {
  return reply.ClientLeft() ? absl::CancelledError("the client has left") : absl::OkStatus();
}

// `events` holds those that have not been written yet.
absl::Status StreamChoices(Choices& choices, Answer& answer, HttpReply& reply,
                           std::string& events) {
  Clock::time_point last_write;
  const auto flush = [&] {
    reply.Write(std::exchange(events, {}));
    last_write = Clock::now();
  };
  events = answer.OpeningEvents(choices.prompt_tokens());
  flush();
  while (!choices.finished()) {
    RETURN_IF_ERROR(CheckClient(reply));
    RETURN_IF_ERROR(choices.Poll([&](int index, const v1::GenerateResponse& news) {
      events += answer.Events(index, news);
      if (events.size() >= kChunkBytes) flush();
    }));
    RETURN_IF_ERROR(choices.Refill());
    if (events.empty() && Clock::now() - last_write >= kIdleInterval) events = answer.IdleEvent();
    if (!events.empty()) flush();
  }
  events = answer.ClosingEvents();
  return absl::OkStatus();
}

absl::Status WriteChoices(Choices& choices, Answer& answer, HttpReply& reply) {
  std::string unsent;
  const auto write = [&](std::string_view text) {
    unsent += text;
    if (unsent.size() < (reply.has_begun() ? kChunkBytes : kMostWholeBytes)) return;
    if (!reply.has_begun()) reply.Start({{"Content-Type", "application/json"}});
    reply.Write(std::exchange(unsent, {}));
  };
  std::vector<JoinedReply> joined(choices.count());
  int64_t held_bytes = 0;
  for (int next = 0; next < choices.count();) {
    RETURN_IF_ERROR(CheckClient(reply));
    RETURN_IF_ERROR(choices.Poll([&](int index, v1::GenerateResponse news) {
      joined[index].Add(std::move(news));
      if (joined[index].finished()) held_bytes += joined[index].bytes();
    }));
    if (held_bytes < kMostHeldBytes) RETURN_IF_ERROR(choices.Refill());
    for (; next < choices.count() && joined[next].finished(); ++next) {
      held_bytes -= joined[next].bytes();
      answer.WriteChoice(next, std::exchange(joined[next], {}), write);
    }
  }
  reply.has_begun() ? reply.Write(unsent) : reply.Send(200, unsent);
  return absl::OkStatus();
}

}  // namespace

int HttpStatus(const absl::Status& error) {
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kFailedPrecondition:
      return 400;
    case absl::StatusCode::kUnauthenticated:
      return 401;
    case absl::StatusCode::kPermissionDenied:
      return 403;
    case absl::StatusCode::kNotFound:
      return 404;
    case absl::StatusCode::kAborted:  // The finished reply breaks its schema.
      return 422;
    case absl::StatusCode::kResourceExhausted:
      return 429;
    case absl::StatusCode::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

absl::Status SendEvents(Choices& choices, Answer& answer, HttpReply& reply) {
  reply.Start({{"Content-Type", "text/event-stream"},
               {"Cache-Control", "no-cache"},
               {"X-Accel-Buffering", "no"}});  // Or nginx would hold tokens back.
  std::string events;
  absl::Status status = Guarded([&] { return StreamChoices(choices, answer, reply, events); });
  const Unguarded unguarded;
  reply.Write(status.ok() ? events : events + answer.ErrorEvents(HttpStatus(status), status));
  return status;
}

absl::Status SendBody(Choices& choices, Answer& answer, HttpReply& reply) {
  absl::Status status = Guarded([&] { return WriteChoices(choices, answer, reply); });
  if (!status.ok() && reply.has_begun()) {
    // For whoever looks at the body. It also keeps it from being JSON, which HTTP/1.0 depends on.
    reply.Write("\n" + answer.ErrorEvents(HttpStatus(status), status));
    reply.BreakOff();
  }
  return status;
}

}  // namespace yoke
