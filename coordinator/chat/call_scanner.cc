#include "coordinator/chat/call_scanner.h"

#include <algorithm>
#include <utility>

#include "coordinator/chat/json_calls.h"

namespace yoke {
namespace {

// What models leave after a call in JSON.
constexpr std::string_view kLeftovers = "}];,";

}  // namespace

CallScanner::CallScanner(const ChatDialect& dialect, CallRules rules, std::string_view prefix)
    : dialect_(dialect), rules_(std::move(rules)) {
  code_.Push(prefix);
}

void CallScanner::Push(std::string_view piece, ReplyParts& parts) {
  held_ += piece;
  pushed_bytes_ += piece.size();
  if (held_.size() >= next_try_bytes_) Scan(ReplyEnd::kNotYet, parts);
}

void CallScanner::Finish(bool turn_ended, ReplyParts& parts) {
  Scan(turn_ended ? ReplyEnd::kTurnEnded : ReplyEnd::kCutOff, parts);
  if (!has_calls_) parts.text += std::exchange(spaces_, {});
}

void CallScanner::Scan(ReplyEnd end, ReplyParts& parts) {
  std::string_view rest = held_;
  while (!has_had_single_call() &&
         (call_ ? ReadCall(rest, end, parts) : ReadProse(rest, end, parts))) {
  }
  held_.erase(0, has_had_single_call() ? held_.size() : held_.size() - rest.size());
  // What is undecided is read again from its start, and may be long. Waiting until it has grown by
  // a share of its length keeps the sum of those readings linear.
  next_try_bytes_ = held_.size() + held_.size() / 64;
}

bool CallScanner::ReadCall(std::string_view& rest, ReplyEnd end, ReplyParts& parts) {
  if (call_->reader == nullptr) {
    rest = {};
    return false;
  }
  ArgumentWriter& arguments = call_->arguments;
  Progress progress = call_->reader->Read(rest, end, arguments);
  if (progress == Progress::kComplete) arguments.Close();
  if (arguments.is_broken()) progress = Progress::kBroken;

  const std::string json = arguments.Take();
  if (!json.empty()) {
    if (parts.calls.empty()) parts.calls.emplace_back();
    parts.calls.back().arguments += json;
    parts.calls.back().is_complete = progress == Progress::kComplete;
  }
  if (progress == Progress::kBroken) call_->reader.reset();
  if (progress == Progress::kComplete) call_.reset();
  return progress != Progress::kOpen;
}

bool CallScanner::ReadProse(std::string_view& rest, ReplyEnd end, ReplyParts& parts) {
  if (follows_call_) {
    AddProse(rest.size() - WithoutFirstSpaces(rest).size(), rest, parts);
    if (!rest.empty() && kLeftovers.find(rest.front()) != std::string_view::npos) {
      DropMarkup(1, rest);
      return true;
    }
    // A block may hold a further call in JSON, or the end of a fence around one.
    if (dialect_.tags != nullptr && (rest.starts_with('{') || rest.starts_with('`'))) {
      return ReadPossibleCall(rest, end, parts);
    }
  }
  AddProse(rest.find(dialect_.layout.open.substr(0, 1)), rest, parts);
  if (rest.empty()) return false;
  if (!LooksForCalls() && dialect_.skip_header == nullptr) {
    AddProse(rest.size(), rest, parts);
  } else if (code_.InFence()) {
    AddProse(1, rest, parts);
  } else {
    return ReadPossibleCall(rest, end, parts);
  }
  return true;
}

bool CallScanner::LooksForCalls() const {
  return !rules_.tools.empty() && !(rules_.has_prose_or_calls && prose_end_ > 0);
}

bool CallScanner::ReadPossibleCall(std::string_view& rest, ReplyEnd end, ReplyParts& parts) {
  Cursor in(rest, end == ReplyEnd::kTurnEnded);
  std::optional<OpenedCall> call;
  if (LooksForCalls()) {
    call = rest.starts_with('{') ? OpenJsonCall(in, rules_.tools)
                                 : dialect_.open_call(in, rules_.tools);
  }
  size_t read_bytes = std::max<size_t>(in.position(), 1);
  in.Rewind(0);
  if (call &&
      (IsIndentedCode(rest.substr(0, read_bytes)) || IsInlineCode(in) || IsPartOfSentence(in))) {
    call.reset();
    read_bytes = std::max(read_bytes, in.position());
  }
  in.Rewind(0);
  const size_t stray_bytes = call ? 0 : StrayTagBytes(in);

  if (in.undecided()) {
    if (end == ReplyEnd::kNotYet) return false;
    // The reply was cut off in what may have become a call.
    const bool is_markup = rest.starts_with('<') && code_.OpenBackticks() == 0;
    if (!is_markup || (rest.size() == 1 && !follows_call_)) AddProse(rest.size(), rest, parts);
    rest = {};
  } else if (call) {
    DropMarkup(read_bytes, rest);
    StartCall(*std::move(call), parts);
  } else {
    DropMarkup(stray_bytes, rest);
    AddProse(read_bytes - std::min(stray_bytes, read_bytes), rest, parts);
  }
  return true;
}

// A call that only starts with spaces is real.
bool CallScanner::IsIndentedCode(std::string_view opening) const {
  const size_t next_line = opening.find('\n');
  return code_.IsIndented() && (next_line == std::string_view::npos ||
                                opening.find_first_of(" \t", next_line) == next_line + 1);
}

// `in` is at a call, and stops after the code. A backtick that nothing closes is an ordinary
// character, and so is one on an earlier line whose partner lies among the call's arguments.
bool CallScanner::IsInlineCode(Cursor& in) {
  const size_t backticks = code_.OpenBackticks();
  if (backticks == 0 || code_.FollowsOpenBackticks()) return backticks > 0;
  while (in.SkipToAnyOf("`\n")) {
    const size_t start = in.position();
    if (in.Peek() == '\n') {
      in.Advance();
      if (in.SeesLineEnd()) return false;
      continue;
    }
    in.SkipAll("`");
    if (in.position() - start != backticks) continue;
    return code_.BackticksAreOnLine() || HoldsEndOfCall(in.Since(0));
  }
  return false;
}

// Stops after the objects that the sentence quotes.
bool CallScanner::IsPartOfSentence(Cursor& in) const {
  if (dialect_.layout.open != "{" || follows_call_ || code_.AtLineStart()) return false;
  in.Rewind(0);
  size_t end = 0;
  while (in.Sees("{")) {
    if (!SkipJsonValue(in)) return false;
    end = in.position();
    in.SkipAll(kLeftovers);
  }
  const bool goes_on = !in.SeesEnd();
  in.Rewind(end);
  return goes_on;
}

bool CallScanner::HoldsEndOfCall(std::string_view text) const {
  if (const TagSyntax* tags = dialect_.tags) {
    return std::min(text.find(tags->block_end), text.find(tags->call_end)) < text.size();
  }
  Cursor in(text, /*is_complete=*/true);
  return in.SkipToAnyOf("{") && SkipJsonValue(in);
}

// `in` is at something that is no call. Returns how much of it is markup all the same.
size_t CallScanner::StrayTagBytes(Cursor& in) {
  if (code_.OpenBackticks() > 0) return 0;
  if (dialect_.skip_header != nullptr) return dialect_.skip_header(in) ? in.position() : 0;
  if (dialect_.tags == nullptr || code_.IsIndented()) return 0;
  if (in.Peek() == '`')
    return in.Take("```") && in.Sees(dialect_.tags->block_end) ? in.position() : 0;
  const std::optional<Tag> tag = dialect_.tags->Read(in);
  if (!tag) return follows_call_ && in.ran_out() ? in.Rest().size() : 0;
  if (follows_call_ && tag->closes()) return in.position();
  if (!follows_call_ && !code_.AtLineStart()) return 0;
  const bool is_block = tag->kind == Tag::Kind::kBlock || tag->kind == Tag::Kind::kBlockEnd;
  if (!is_block && !(has_calls_ && tag->closes())) return 0;
  return in.SeesLineEnd() || in.Sees("<") || in.Sees("{") ? in.position() : 0;
}

void CallScanner::AddProse(size_t bytes, std::string_view& rest, ReplyParts& parts) {
  const std::string_view text = rest.substr(0, bytes);
  const std::string_view solid = WithoutFinalSpaces(text);
  if (!solid.empty()) {
    spaces_ += solid;
    const bool starts_text = has_calls_ && text_bytes_ == 0;
    const std::string_view passed = starts_text ? WithoutFirstSpaces(spaces_) : spaces_;
    parts.text += passed;
    text_bytes_ += passed.size();
    spaces_.clear();
    prose_end_ = pushed_bytes_ - rest.size() + solid.size();
    follows_call_ = false;
  }
  spaces_ += text.substr(solid.size());
  code_.Push(text);
  rest.remove_prefix(text.size());
}

void CallScanner::DropMarkup(size_t bytes, std::string_view& rest) {
  if (follows_call_ && bytes > 0) spaces_.resize(spaces_before_calls_);
  rest.remove_prefix(bytes);
}

void CallScanner::StartCall(OpenedCall call, ReplyParts& parts) {
  call_.emplace(std::move(call.reader),
                ArgumentWriter(rules_.tools.Find(call.name).value_or(ToolSchema())));
  parts.calls.push_back({.name = std::move(call.name), .text_offset = text_bytes_});
  has_calls_ = follows_call_ = true;
  spaces_before_calls_ = spaces_.size();
  code_ = {};
}

}  // namespace yoke
