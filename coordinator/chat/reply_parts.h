// What is read from a piece of a reply.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace yoke {

// The news of one tool call. The next call starts only after this one is complete.
struct CallPiece {
  bool operator==(const CallPiece&) const = default;

  std::string name;        // In the call's first piece only.
  size_t text_offset = 0;  // Likewise: the bytes of the reply's text that precede the call.
  std::string arguments;   // The pieces join to a JSON object, but only once the call is complete.
  bool is_complete = false;
};

struct ReplyParts {
  bool operator==(const ReplyParts&) const = default;

  std::string reasoning;
  std::string text;
  std::vector<CallPiece> calls;
};

}  // namespace yoke
