#include "coordinator/grammar/quotations.h"

namespace yoke {

std::string_view Quotations::Push(std::string_view text) {
  size_t quoted_bytes = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (is_open_) quoted_bytes = i + 1;
    // A backtick that its line does not close is a stray one, unless the line ends in a tag.
    if (text[i] == '\n' && last_byte_ == '>' && is_open_) spans_lines_ = true;
    last_byte_ = text[i];
    code_.Push(text.substr(i, 1));
    MarkdownCode code = code_;  // A question ends a run of backticks that may yet go on.
    spans_lines_ = spans_lines_ && code.OpenBackticks() > 0;
    is_open_ = spans_lines_ || code.InFence() || code.IsIndented() || code.BackticksAreOnLine();
  }
  return text.substr(quoted_bytes);
}

}  // namespace yoke
