// Cuts a template into lexemes, with Jinja's trim_blocks and lstrip_blocks on.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace yoke::jinja {

struct Lexeme {
  enum class Kind : uint8_t {
    kText,    // What stands between tags, less the white space that they trim.
    kSymbol,  // An operator, a bracket, or one of {{ }} {% %}.
    kName,
    kString,  // Without its quotes and escapes.
    kInteger,
    kFloat,
    kEnd,
  };

  Kind kind;
  std::string text;
  int line;
};

// The last lexeme is the only kEnd.
std::vector<Lexeme> Lex(std::string_view source);

}  // namespace yoke::jinja
