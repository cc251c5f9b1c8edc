#include "coordinator/api/refusal_log.h"

#include <algorithm>
#include <optional>

#include "absl/strings/str_cat.h"
#include "coordinator/memory/memory_guard.h"
#include "coordinator/service/parameter_error.h"
#include "proto/inference.pb.h"

namespace yoke {
namespace {

// Messages that start like this hold nothing of the request but counts.
constexpr std::string_view kHarmlessMessages[] = {
    kOutOfMemory,
    kNoThread,
    "prompt is too long",
    "the prompt has",
    "the prompt is empty",
    "the queue is full",
    "the server is stopping",
    "give only one of",
    "the model is still loading",
    "give messages or text",
};

// How messages start, unless they start with a field's name.
constexpr std::string_view kSubjects[] = {
    "the body",
    "the chat template",
    "the schema of the reply",
    "the schema of the tool",
    "the request's image",
    "the reply",
    "token id",
    "a stop string",
    "the server has failed",
    "the model",
    "a reply of a given form",
    "the request",
};

// The first of these that a message holds says what is wrong with its subject.
constexpr std::pair<std::string_view, std::string_view> kComplaints[] = {
    {"cannot be loaded", "cannot be loaded"},
    {"template failed", "raised an error on these messages"},
    {"not valid JSON", "not valid JSON"},
    {"nests deeper", "nested too deeply"},
    {"not of its type", "not a valid message"},
    {"is required", "missing"},
    {"was not found", "not found"},
    {"not supported", "not supported"},
    {"no vision encoder", "the model takes only text"},
    {"the limit is", "over a limit"},
    {"more than", "over a limit"},
    {"out of range", "out of range"},
    {"must be from", "out of range"},
    {"0 or more", "out of range"},
    {"must be", "of the wrong type or value"},
    {"not a finite number", "its output is not finite"},
    {"given up", "the workers failed on this request twice"},
    {"no room", "no room beside other requests"},
};

std::string_view GeneralComplaint(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
      return "invalid";
    case absl::StatusCode::kOutOfRange:
    case absl::StatusCode::kResourceExhausted:
      return "over a limit";
    case absl::StatusCode::kFailedPrecondition:
      return "no usable chat template";
    case absl::StatusCode::kAborted:
      return "the finished reply breaks its schema";
    case absl::StatusCode::kUnavailable:
      return "the model is unavailable";
    default:
      return "internal error";
  }
}

std::string SubjectOf(const absl::Status& error) {
  // Only the outermost name is sure to be the API's own.
  if (const std::optional<std::string> parameter = ParameterOf(error)) {
    return parameter->substr(0, parameter->find_first_of(".["));
  }
  const std::string message(error.message());
  const std::string word = message.substr(0, message.find_first_of(".[ "));
  for (const auto* fields : {v1::GenerateRequest::descriptor(), v1::Sampling::descriptor()}) {
    if (const auto* field = fields->FindFieldByName(word)) return field->name();
  }
  for (const std::string_view subject : kSubjects) {
    if (message.starts_with(subject)) return std::string(subject);
  }
  return "the request";
}

}  // namespace

std::string LoggableCause(const absl::Status& error) {
  std::string message(error.message());
  const auto opens = [&](std::string_view start) { return message.starts_with(start); };
  if (absl::IsUnauthenticated(error) || absl::IsPermissionDenied(error) ||
      (!ParameterOf(error) && std::ranges::any_of(kHarmlessMessages, opens))) {
    return message;
  }
  const auto* known = std::ranges::find_if(kComplaints, [&](const auto& complaint) {
    return message.find(complaint.first) != std::string::npos;
  });
  const bool is_known = known != std::end(kComplaints) && !absl::IsAborted(error);
  return SubjectOf(error).append(": ").append(is_known ? known->second
                                                       : GeneralComplaint(error.code()));
}

RefusalLog::~RefusalLog() { LogSkipped(in_minute_ - kMostLinesPerMinute); }

void RefusalLog::Note(std::string_view route, std::string_view status, std::string_view cause,
                      Clock::time_point now) {
  std::unique_lock lock(mutex_);
  int64_t skipped = 0;
  if (now >= minute_end_) {
    minute_end_ = now + std::chrono::minutes(1);
    skipped = std::exchange(in_minute_, 0) - kMostLinesPerMinute;
  }
  const int64_t number = ++in_minute_;
  lock.unlock();

  LogSkipped(skipped);
  if (number <= kMostLinesPerMinute) {
    log_(std::string(route).append(" failed with ").append(status).append(": ").append(cause));
  } else if (number == kMostLinesPerMinute + 1) {
    log_("so many requests fail that this minute's others are only counted");
  }
}

void RefusalLog::LogSkipped(int64_t count) const {
  if (count > 0) log_(absl::StrCat(count, " more requests failed, and were not logged"));
}

}  // namespace yoke
