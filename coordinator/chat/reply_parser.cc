#include "coordinator/chat/reply_parser.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

// `text` without an end that may grow into `marker`.
std::string_view WithoutStartOf(std::string_view marker, std::string_view text) {
  for (size_t size = std::min(marker.size(), text.size()); size > 0; --size) {
    if (text.ends_with(marker.substr(0, size))) return text.substr(0, text.size() - size);
  }
  return text;
}

bool NeedsScanner(const ReplyFormat& format) {
  return !format.calls.tools.empty() || format.dialect->skip_header != nullptr;
}

}  // namespace

bool ReplyFormat::IsMarkup(std::string_view token) const {
  return token == dialect->reasoning.open || token == dialect->reasoning.close ||
         (NeedsScanner(*this) && dialect->Uses(token));
}

ReplyParser::ReplyParser(std::optional<ReplyFormat> format, const std::vector<std::string>& stops)
    : format_(std::move(format)),
      section_(format_ && format_->prefix.empty() ? Section::kOpening : Section::kAnswer),
      stops_(stops) {
  if (!format_) return;
  const CallRules& calls = format_->calls;
  reasoning_.emplace(*format_->dialect, CallRules{calls.tools});
  if (NeedsScanner(*format_)) answer_.emplace(*format_->dialect, calls, format_->prefix);
}

ReplyParts ReplyParser::Push(std::string_view piece) {
  ReplyParts parts;
  held_ += piece;
  if (held_.size() >= next_try_bytes_) ReadHeld(/*is_complete=*/false, parts);
  return parts;
}

ReplyParts ReplyParser::Finish(bool turn_ended) {
  ReplyParts parts;
  ReadHeld(/*is_complete=*/true, parts);
  if (section_ == Section::kReasoning) HoldFinalCalls(turn_ended, parts);
  turn_ended ? AddAnswer(held_reasoning_, parts) : ReleaseAllReasoning(parts);
  AddAnswer(stops_.Finish(), parts);
  if (answer_) answer_->Finish(turn_ended && !stop_string(), parts);
  return parts;
}

bool ReplyParser::Keeps(std::string_view token) const {
  if (!format_) return false;
  const std::optional<CallScanner>& scanner =
      section_ == Section::kReasoning ? reasoning_ : answer_;
  return format_->IsMarkup(token) || (scanner && scanner->in_call());
}

std::string_view ReplyParser::ReasoningEnding() const {
  const bool is_reasoning = section_ == Section::kOpening
                                ? format_->opening == Opening::kInReasoning
                                : section_ == Section::kReasoning;
  return is_reasoning ? format_->dialect->reasoning.ending : "";
}

void ReplyParser::ReadHeld(bool is_complete, ReplyParts& parts) {
  std::string_view rest = held_;
  if (section_ == Section::kOpening) ReadOpening(rest, is_complete, parts);
  do {
    if (section_ == Section::kReasoning) ReadReasoning(rest, is_complete, parts);
  } while (section_ == Section::kAfterReasoning && ReopensReasoning(rest, is_complete, parts));
  if (section_ == Section::kAnswer) AddAnswer(stops_.Push(std::exchange(rest, {})), parts);
  held_.erase(0, held_.size() - rest.size());
  // White space before the opening is read again with each piece.
  next_try_bytes_ = held_.size() + held_.size() / 64;
}

// Models write the markers even where the prompt has, so both are read at any opening.
void ReplyParser::ReadOpening(std::string_view& rest, bool is_complete, ReplyParts& parts) {
  const ReasoningMarkers& markers = format_->dialect->reasoning;
  Cursor in(rest, is_complete);
  const bool opens = in.Take(markers.open);
  if (opens && !markers.label.empty()) in.Take(markers.label);
  const bool closes = !opens && in.Take(markers.close);
  if (in.undecided()) return;
  rest = in.Rest();
  if (closes) {
    section_ = Section::kAfterReasoning;
  } else {
    const bool reasons = opens || format_->opening == Opening::kInReasoning;
    section_ = reasons ? Section::kReasoning : Section::kAnswer;
    if (!reasons) AddAnswer(format_->dialect->message_start, parts);
  }
}

// Where a reply is a run of messages, several of them may be reasoning.
bool ReplyParser::ReopensReasoning(std::string_view& rest, bool is_complete, ReplyParts& parts) {
  const ChatDialect& dialect = *format_->dialect;
  rest = WithoutFirstSpaces(rest);
  Cursor in(rest, is_complete);
  const bool reopens = !dialect.message_start.empty() && in.Take(dialect.message_start) &&
                       in.Take(dialect.reasoning.open);
  if (rest.empty() || in.undecided()) return false;
  ReleaseAllReasoning(parts);
  section_ = reopens ? Section::kReasoning : Section::kAnswer;
  if (!reopens) return false;
  rest = in.Rest();
  if (released_bytes_ > 0) parts.reasoning += "\n\n";
  reasoning_.emplace(dialect, CallRules{format_->calls.tools});
  released_bytes_ = 0;
  return true;
}

void ReplyParser::ReadReasoning(std::string_view& rest, bool is_complete, ReplyParts& parts) {
  if (released_bytes_ == 0 && held_reasoning_.empty()) rest = WithoutFirstSpaces(rest);
  const std::string_view close = format_->dialect->reasoning.close;
  for (size_t at = 0; (at = rest.find(close)) != std::string_view::npos;) {
    AddReasoning(at, rest, parts);
    // The model may be thinking about the marker itself, as in `</think>`.
    if (open_quote_ != 0 && rest.size() == close.size() && !is_complete) return;
    if (open_quote_ == 0 || !rest.substr(close.size()).starts_with(open_quote_)) {
      rest.remove_prefix(close.size());
      section_ = Section::kAfterReasoning;
      return HoldFinalCalls(/*may_count=*/true, parts);
    }
    AddReasoning(close.size(), rest, parts);
  }
  AddReasoning((is_complete ? rest : WithoutStartOf(close, rest)).size(), rest, parts);
}

void ReplyParser::AddReasoning(size_t bytes, std::string_view& rest, ReplyParts& parts) {
  const std::string_view text = rest.substr(0, bytes);
  rest.remove_prefix(bytes);
  for (const char byte : text) {
    const bool starts_word =
        std::string_view(" \n(=").find(last_reasoning_byte_) != std::string_view::npos;
    open_quote_ = starts_word && (byte == '`' || byte == '"' || byte == '\'') ? byte : '\0';
    last_reasoning_byte_ = byte;
  }
  held_reasoning_ += text;
  ReplyParts ignored;
  reasoning_->Push(text, ignored);
  ReleaseReasoning(reasoning_->prose_end() - released_bytes_, parts);
}

void ReplyParser::ReleaseReasoning(size_t bytes, ReplyParts& parts) {
  parts.reasoning.append(held_reasoning_, 0, bytes);
  held_reasoning_.erase(0, bytes);
  released_bytes_ += bytes;
}

// At the end of the reasoning: releases it, but for any calls that it ends with.
void ReplyParser::HoldFinalCalls(bool may_count, ReplyParts& parts) {
  ReplyParts ignored;
  reasoning_->Finish(may_count, ignored);
  ReleaseReasoning(reasoning_->prose_end() - released_bytes_, parts);
  if (!may_count || !reasoning_->ends_in_calls()) ReleaseAllReasoning(parts);
}

void ReplyParser::ReleaseAllReasoning(ReplyParts& parts) {
  ReleaseReasoning(WithoutFinalSpaces(held_reasoning_).size(), parts);
  held_reasoning_.clear();
}

void ReplyParser::AddAnswer(std::string_view text, ReplyParts& parts) {
  if (answer_) return answer_->Push(text, parts);
  parts.text += text;
}

}  // namespace yoke
