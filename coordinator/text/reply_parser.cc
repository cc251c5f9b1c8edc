#include "coordinator/text/reply_parser.h"

#include <algorithm>

namespace yoke {
namespace {

constexpr std::string_view kThink = "<think>";
constexpr std::string_view kEndThink = "</think>";

std::string_view WithoutFinalSpaces(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// `text` without an end that may grow into `tag`.
std::string_view WithoutStartOf(std::string_view tag, std::string_view text) {
  for (size_t size = std::min(tag.size(), text.size()); size > 0; --size) {
    if (text.ends_with(tag.substr(0, size))) return text.substr(0, text.size() - size);
  }
  return text;
}

}  // namespace

bool OpensReasoning(std::string_view prompt) {
  return WithoutFinalSpaces(prompt).ends_with(kThink);
}

bool ClosesReasoning(std::string_view prompt) {
  return WithoutFinalSpaces(prompt).ends_with(kEndThink);
}

std::string ReplyParser::Trimmer::Pass(std::string_view text) {
  const std::string_view solid = WithoutFinalSpaces(text);
  std::string passed;
  if (!solid.empty()) {
    passed = std::exchange(spaces, {}).append(solid);
    if (trim_start && !started) passed.erase(0, passed.find_first_not_of(kSpaces));
    started = true;
  }
  spaces += text.substr(solid.size());
  return passed;
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)),
      in_reasoning_(format_.starts_in_reasoning),
      text_{.trim_start = in_reasoning_} {}

bool ReplyParser::Needs(std::string_view token) const {
  return token == kThink || token == kEndThink ||
         (format_.syntax != nullptr && format_.syntax->Uses(token));
}

ReplyParts ReplyParser::Push(std::string_view piece) {
  held_ += piece;
  if (held_.size() >= next_try_bytes_) ReadHeld(Ending::kNotYet);
  return std::exchange(parts_, {});
}

ReplyParts ReplyParser::Finish(bool turn_ended) {
  ReadHeld(turn_ended ? Ending::kTurnEnded : Ending::kCutOff);
  if (!has_calls_) parts_.text += text_.Rest();
  return std::exchange(parts_, {});
}

void ReplyParser::ReadHeld(Ending ending) {
  std::string_view rest = held_;
  if (at_opening_) ReadOpening(rest, ending);
  if (!at_opening_ && in_reasoning_) ReadReasoning(rest, ending);
  if (!at_opening_ && !in_reasoning_) ReadTextAndCalls(rest, ending);
  held_.erase(0, held_.size() - rest.size());
  // An unfinished call is read again from its start, and may hold a whole file. Waiting until it
  // has grown by a share of its length keeps the sum of those readings linear.
  next_try_bytes_ = held_.size() + held_.size() / 64;
}

void ReplyParser::ReadOpening(std::string_view& rest, Ending ending) {
  Cursor in(rest);
  const bool opens = in.Take({kThink});
  const bool closes = !opens && in.Take({kEndThink});
  if (in.undecided() && ending == Ending::kNotYet) return;
  at_opening_ = false;
  if (!opens && !closes) return;
  in_reasoning_ = opens;
  text_.trim_start = true;
  rest.remove_prefix(in.position());
}

void ReplyParser::ReadReasoning(std::string_view& rest, Ending ending) {
  if (const size_t end = rest.find(kEndThink); end != std::string_view::npos) {
    AddText(rest.substr(0, end));
    rest.remove_prefix(end + kEndThink.size());
    in_reasoning_ = false;
    return;
  }
  std::string_view sure = ending == Ending::kNotYet ? WithoutStartOf(kEndThink, rest) : rest;
  const size_t unsure_bytes = rest.size() - sure.size();
  ReadTextAndCalls(sure, ending);
  rest = rest.substr(rest.size() - unsure_bytes - sure.size());
}

void ReplyParser::ReadTextAndCalls(std::string_view& rest, Ending ending) {
  const auto take = [&rest](size_t bytes) {
    const std::string_view taken = rest.substr(0, bytes);
    rest.remove_prefix(taken.size());
    return taken;
  };
  if (format_.syntax == nullptr) return AddText(take(rest.size()));
  while (!done()) {
    AddText(take(rest.find(format_.syntax->first_byte)));
    if (rest.empty()) return;
    Cursor in(rest);
    std::vector<ToolCall> calls = ReadCalls(in);
    if (in.undecided() && ending == Ending::kNotYet) return;
    const std::string_view read = take(std::max<size_t>(in.position(), 1));
    const bool counts = !calls.empty() && (!in_reasoning_ || ending == Ending::kTurnEnded);
    counts ? AddCalls(std::move(calls)) : AddText(read);
  }
}

// One call; or in the reasoning, a run of calls that reaches the end of the text.
std::vector<ToolCall> ReplyParser::ReadCalls(Cursor& in) const {
  std::vector<ToolCall> calls;
  while (std::optional<ToolCall> call = format_.syntax->Read(in, format_.tools)) {
    calls.push_back(*std::move(call));
    if (!in_reasoning_) return calls;
    in.SkipSpaces();
    if (!in.Peek()) return calls;
  }
  return {};
}

void ReplyParser::AddText(std::string_view text) {
  if (in_reasoning_) {
    parts_.reasoning += reasoning_.Pass(text);
  } else {
    parts_.text += text_.Pass(text);
  }
}

void ReplyParser::AddCalls(std::vector<ToolCall> calls) {
  if (format_.single_call) calls.resize(1);
  std::ranges::move(calls, std::back_inserter(parts_.calls));
  has_calls_ = true;
  text_.trim_start = true;
}

}  // namespace yoke
