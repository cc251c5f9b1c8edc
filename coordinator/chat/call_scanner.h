// Separates prose from tool calls, as they stream.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "coordinator/chat/dialect.h"
#include "coordinator/chat/markdown_code.h"
#include "coordinator/chat/reply_parts.h"

namespace yoke {

struct CallRules {
  Toolbox tools;                    // Without any, nothing is a call.
  bool single_call = false;         // Drops everything after the first call.
  bool has_prose_or_calls = false;  // The reply is one or the other, as under a schema.
};

// What the parts join to does not depend on how the text is divided, and the time is linear in it.
// - A call that is quoted as Markdown code, or inside another call, is text.
// - A call without tags that starts within a sentence is text, unless only calls follow it.
// - A call that lacks only its closing tags when the turn ends is complete.
// - Tags that belong to no call are dropped, unless prose mentions them.
// - White space is dropped between calls, and where only calls precede or follow it.
// - After a call that cannot be read nothing is passed on, since its end is unknown.
class CallScanner {
 public:
  // `prefix` is prose that the text continues.
  CallScanner(const ChatDialect& dialect, CallRules rules, std::string_view prefix = {});

  // These append to `parts` what later text can no longer change.
  void Push(std::string_view piece, ReplyParts& parts);
  void Finish(bool turn_ended, ReplyParts& parts);

  bool in_call() const { return call_.has_value() || held_.size() > 1; }
  // Whether there are calls, and all are complete.
  bool has_whole_calls() const { return has_calls_ && !call_; }
  bool has_had_single_call() const { return rules_.single_call && has_whole_calls(); }
  // Whether only complete calls follow the last prose.
  bool ends_in_calls() const { return follows_call_ && !call_; }
  // The bytes of all pieces up to the last prose that is not white space.
  size_t prose_end() const { return prose_end_; }

 private:
  struct Call {
    std::unique_ptr<CallReader> reader;  // Null once the call is broken.
    ArgumentWriter arguments;
  };

  void Scan(ReplyEnd end, ReplyParts& parts);
  // These remove from `rest` what they can decide, and return false if they need more text.
  bool ReadCall(std::string_view& rest, ReplyEnd end, ReplyParts& parts);
  bool ReadProse(std::string_view& rest, ReplyEnd end, ReplyParts& parts);
  bool ReadPossibleCall(std::string_view& rest, ReplyEnd end, ReplyParts& parts);

  bool LooksForCalls() const;
  bool IsIndentedCode(std::string_view opening) const;
  bool IsInlineCode(Cursor& in);
  bool IsPartOfSentence(Cursor& in) const;
  bool HoldsEndOfCall(std::string_view text) const;
  size_t StrayTagBytes(Cursor& in);
  void AddProse(size_t bytes, std::string_view& rest, ReplyParts& parts);
  void DropMarkup(size_t bytes, std::string_view& rest);
  void StartCall(OpenedCall call, ReplyParts& parts);

  const ChatDialect& dialect_;
  const CallRules rules_;
  MarkdownCode code_;
  std::optional<Call> call_;
  bool has_calls_ = false;
  bool follows_call_ = false;

  std::string held_;
  size_t next_try_bytes_ = 0;  // Of `held_`.
  size_t pushed_bytes_ = 0;
  size_t prose_end_ = 0;
  size_t text_bytes_ = 0;
  std::string spaces_;  // They wait for prose to follow them.
  size_t spaces_before_calls_ = 0;
};

}  // namespace yoke
