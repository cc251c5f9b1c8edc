// The regular expressions of JSON Schema, as the validator runs them.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/base/status.h"

namespace yoke {

// Immutable and cheap to copy.
class Pattern {
 public:
  // `source` has ECMAScript's syntax. A failure's message is the reason alone.
  static absl::StatusOr<Pattern> Compile(std::string_view source);

  // Whether it matches anywhere in `text`. A search that backtracks too much counts as no match.
  // \w and \s may mean ASCII, as in PCRE, or Unicode, as in Python and Rust: either will do.
  bool Finds(std::string_view text) const;

  const std::string& source() const;
  size_t size_bytes() const;

 private:
  struct Code;

  std::shared_ptr<const Code> code_;
};

// The pattern that stands for a value of `format`. Null for a format that is only an annotation.
const Pattern* FormatPattern(std::string_view format);

}  // namespace yoke
