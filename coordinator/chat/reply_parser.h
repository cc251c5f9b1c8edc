// Takes a reply apart, as it streams, into reasoning, text and tool calls.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/chat/call_scanner.h"
#include "coordinator/chat/dialect.h"
#include "coordinator/chat/reply_parts.h"
#include "coordinator/text/streaming.h"

namespace yoke {

// How the prompt lets a reply begin.
enum class Opening : uint8_t { kAnswer, kMayReason, kInReasoning };

struct ReplyFormat {
  // Whether the parser must see a control token with this spelling, which is otherwise no text.
  bool IsMarkup(std::string_view token) const;

  const ChatDialect* dialect = &kWithoutCalls;
  Opening opening = Opening::kMayReason;
  CallRules calls;
  std::string prefix;  // The text of the message that the reply continues.
};

// What the parts join to does not depend on how the reply is divided into pieces. Valid UTF-8
// pieces give valid UTF-8 parts, and the time is linear in the reply.
// - Reasoning lies between its opening marker, at the start, and the first closing one that is not
// in quotes. White space
//   around it is dropped.
// - A call inside the reasoning counts only if the turn ends with it, without an answer.
// - Stop strings apply to all that follows the reasoning.
// - CallScanner has the rules for calls.
class ReplyParser {
 public:
  // Without a format, as for a raw completion, the whole reply is text.
  explicit ReplyParser(std::optional<ReplyFormat> format,
                       const std::vector<std::string>& stops = {});

  // The parts that later pieces can no longer change.
  ReplyParts Push(std::string_view piece);
  // The rest. `turn_ended` is false if the reply was cut off.
  ReplyParts Finish(bool turn_ended);

  // Whether a control token that comes next must be pushed as its spelling, instead of dropped.
  bool Keeps(std::string_view token) const;
  // What would end the reasoning now. Empty unless the reply is in it.
  std::string_view ReasoningEnding() const;

  const std::optional<std::string>& stop_string() const { return stops_.match(); }
  bool has_whole_calls() const { return answer_ && answer_->has_whole_calls(); }
  bool has_had_single_call() const { return answer_ && answer_->has_had_single_call(); }

 private:
  enum class Section : uint8_t { kOpening, kReasoning, kAfterReasoning, kAnswer };

  void ReadHeld(bool is_complete, ReplyParts& parts);
  // Each removes what it can decide from the start of `rest`.
  void ReadOpening(std::string_view& rest, bool is_complete, ReplyParts& parts);
  bool ReopensReasoning(std::string_view& rest, bool is_complete, ReplyParts& parts);
  void ReadReasoning(std::string_view& rest, bool is_complete, ReplyParts& parts);

  void AddReasoning(size_t bytes, std::string_view& rest, ReplyParts& parts);
  void ReleaseReasoning(size_t bytes, ReplyParts& parts);
  void ReleaseAllReasoning(ReplyParts& parts);
  void HoldFinalCalls(bool may_count, ReplyParts& parts);
  void AddAnswer(std::string_view text, ReplyParts& parts);

  std::optional<ReplyFormat> format_;
  Section section_;
  std::string held_;
  size_t next_try_bytes_ = 0;  // Of `held_`.

  // The end of the reasoning waits while it may be calls with which the turn ends.
  std::optional<CallScanner> reasoning_;
  std::string held_reasoning_;
  size_t released_bytes_ = 0;
  char last_reasoning_byte_ = '\n';
  char open_quote_ = 0;  // That byte, if it opens a quotation.

  StopMatcher stops_;
  std::optional<CallScanner> answer_;  // Unless all that follows the reasoning is text.
};

}  // namespace yoke
