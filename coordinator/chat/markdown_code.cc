#include "coordinator/chat/markdown_code.h"

#include <utility>

#include "absl/strings/ascii.h"

namespace yoke {
namespace {

constexpr size_t kFenceLength = 3;
constexpr size_t kMaxTildes = 5;
constexpr size_t kCodeIndentation = 4;

// Whether `byte` can stand before a fence that opens, or that closes.
bool IsMargin(char byte, bool in_fence) {
  const std::string_view marks = in_fence ? " \t>" : " \t>-*+.)0123456789";
  return marks.find(byte) != std::string_view::npos;
}

}  // namespace

void MarkdownCode::Push(std::string_view text) {
  for (const char byte : text) {
    if (byte != run_.byte) EndRun();
    const char before = std::exchange(last_byte_, byte);
    if (byte == '\n') {
      EndLine();
      continue;
    }
    const bool is_space = absl::ascii_isspace(byte);
    if (byte == '`' || byte == '~') {
      if (run_.length == 0) run_ = {byte, 0, column_, line_is_margin_, before};
      ++run_.length;
    } else {
      span_is_empty_ = false;
      if (!is_space) line_closes_fence_ = line_opens_with_closer_ = false;
      if (!absl::ascii_isalnum(byte) && byte != '\r') span_is_one_word_ = false;
    }
    column_ += byte == '\t' ? kCodeIndentation : 1;
    line_is_margin_ = line_is_margin_ && IsMargin(byte, fence_.length > 0);
    line_is_blank_ = line_is_blank_ && is_space;
    has_text_ = has_text_ || !is_space;
  }
}

bool MarkdownCode::InFence() {
  EndRun();
  return fence_.length > 0 && !line_opens_with_closer_;
}

bool MarkdownCode::IsIndented() const {
  return has_text_ && line_is_blank_ && column_ >= kCodeIndentation;
}

size_t MarkdownCode::OpenBackticks() {
  EndRun();
  return span_.length;
}

void MarkdownCode::EndRun() {
  const Run run = std::exchange(run_, {});
  if (run.length == 0) return;
  if (fence_.length > 0) return EndRunInFence(run);
  const bool is_underline = run.byte == '~' && run.length > kMaxTildes;
  if (run.byte == '`' && run.length == span_.length) {
    span_ = {};
  } else if (run.opens_line && run.length >= kFenceLength && !is_underline) {
    fence_ = run;
    fence_opened_on_line_ = true;
    span_ = {};
  } else if (run.byte == '`' && span_.length == 0 && run.before != '\\') {
    span_ = run;
    span_is_on_line_ = span_is_empty_ = span_is_one_word_ = true;
  }
}

void MarkdownCode::EndRunInFence(const Run& run) {
  const bool matches = run.byte == fence_.byte && run.length >= fence_.length;
  if (matches && fence_opened_on_line_) fence_ = {};  // It was inline code.
  line_opens_with_closer_ =
      matches && run.opens_line && run.column < fence_.column + kCodeIndentation;
  line_closes_fence_ = line_opens_with_closer_ || (matches && !absl::ascii_isspace(run.before));
}

void MarkdownCode::EndLine() {
  if (line_closes_fence_) fence_ = {};
  if (span_.length >= kFenceLength && span_is_one_word_) fence_ = std::exchange(span_, {});
  if (line_is_blank_) span_ = {};
  fence_opened_on_line_ = line_closes_fence_ = line_opens_with_closer_ = false;
  span_is_on_line_ = span_is_empty_ = span_is_one_word_ = false;
  line_is_blank_ = line_is_margin_ = true;
  column_ = 0;
}

}  // namespace yoke
