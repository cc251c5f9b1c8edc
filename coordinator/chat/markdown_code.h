// Follows where a Markdown text is code, as it streams.
#pragma once

#include <cstddef>
#include <string_view>

namespace yoke {

// Knows fenced and indented blocks and inline code as CommonMark has them, and fences that share
// their line with other text, as models write them. The questions are about the next byte, where a
// call may start.
class MarkdownCode {
 public:
  void Push(std::string_view text);

  bool InFence();
  // Whether the line so far is the indentation of code.
  bool IsIndented() const;
  // The number of backticks that have opened inline code, or 0. Only if as many follow within the
  // paragraph is it really code.
  size_t OpenBackticks();
  bool FollowsOpenBackticks() { return OpenBackticks() > 0 && span_is_empty_; }
  bool BackticksAreOnLine() { return OpenBackticks() > 0 && span_is_on_line_; }
  // Whether the line so far is white space.
  bool AtLineStart() const { return line_is_blank_; }

 private:
  // A run of backticks or tildes.
  struct Run {
    char byte = 0;
    size_t length = 0;
    size_t column = 0;
    bool opens_line = false;  // After any marks of a list or a quotation.
    char before = 0;
  };

  void EndRun();
  void EndRunInFence(const Run& run);
  void EndLine();

  Run run_;
  Run fence_;
  Run span_;
  bool fence_opened_on_line_ = false;
  bool line_closes_fence_ = false;
  bool line_opens_with_closer_ = false;
  bool span_is_on_line_ = false;
  bool span_is_empty_ = false;
  bool span_is_one_word_ = false;

  char last_byte_ = 0;
  size_t column_ = 0;
  bool line_is_blank_ = true;
  bool line_is_margin_ = true;
  bool has_text_ = false;
};

}  // namespace yoke
