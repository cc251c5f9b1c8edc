// Follows where the start of a call would probably be a quotation. CallScanner decides by what
// comes after it, which a mask cannot wait for.
#pragma once

#include <string_view>

#include "coordinator/chat/markdown_code.h"

namespace yoke {

class Quotations {
 public:
  // Returns the end of `text` that follows the last quotation.
  std::string_view Push(std::string_view text);
  bool IsOpen() const { return is_open_; }

 private:
  MarkdownCode code_;
  char last_byte_ = 0;
  bool spans_lines_ = false;
  bool is_open_ = false;
};

}  // namespace yoke
