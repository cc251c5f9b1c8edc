// Takes a chat reply apart, as it streams, into reasoning, text and tool calls.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "coordinator/text/call_syntax.h"
#include "coordinator/text/toolbox.h"

namespace yoke {

// Whether the template has opened the reasoning, so that the reply starts inside it.
bool OpensReasoning(std::string_view prompt);
// Whether it has closed it too, so that the model is not to reason.
bool ClosesReasoning(std::string_view prompt);

struct ReplyFormat {
  bool starts_in_reasoning = false;
  const CallSyntax* syntax = nullptr;  // Null if no tools are on offer.
  Toolbox tools;
  bool single_call = false;  // Drops everything after the first call.
};

struct ReplyParts {
  bool operator==(const ReplyParts&) const = default;

  std::string reasoning;
  std::string text;
  std::vector<ToolCall> calls;
};

// What the parts join to does not depend on how the reply is divided into pieces. Valid UTF-8
// pieces give valid UTF-8 parts, and the time is linear in the reply.
// - Reasoning lies between <think>, at the start, and the first </think>.
// - A call inside the reasoning counts only if the turn ends with it.
// - What cannot be read as a call is text.
// - White space is dropped around the reasoning, and where only a call precedes or follows it.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  // Whether the parser must see a control token with this spelling, which is otherwise no text.
  bool Needs(std::string_view token) const;

  // The parts that later pieces can no longer change.
  ReplyParts Push(std::string_view piece);
  // The rest. `turn_ended` is false if the reply was cut off.
  ReplyParts Finish(bool turn_ended);

  bool has_calls() const { return has_calls_; }
  // Whether it has had the single call.
  bool done() const { return format_.single_call && has_calls_; }

 private:
  enum class Ending : uint8_t { kNotYet, kCutOff, kTurnEnded };

  // Passes text on, but holds white space back until something follows it.
  struct Trimmer {
    std::string Pass(std::string_view text);
    std::string Rest() const { return trim_start && !started ? "" : spaces; }

    bool trim_start = false;
    bool started = false;
    std::string spaces;
  };

  // Each takes what it can decide from the start of `rest`.
  void ReadOpening(std::string_view& rest, Ending ending);
  void ReadReasoning(std::string_view& rest, Ending ending);
  void ReadTextAndCalls(std::string_view& rest, Ending ending);

  void ReadHeld(Ending ending);
  std::vector<ToolCall> ReadCalls(Cursor& in) const;
  void AddText(std::string_view text);
  void AddCalls(std::vector<ToolCall> calls);

  ReplyFormat format_;
  bool at_opening_ = true;
  bool in_reasoning_;
  bool has_calls_ = false;
  std::string held_;
  size_t next_try_bytes_ = 0;  // Of `held_`.
  Trimmer reasoning_{.trim_start = true};
  Trimmer text_;
  ReplyParts parts_;
};

}  // namespace yoke
