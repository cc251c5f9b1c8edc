// Parses replies for the tests, and checks on the way that how they are cut changes nothing.
#pragma once

#include <functional>
#include <ostream>
#include <string>
#include <vector>

#include "coordinator/chat/reply_parser.h"

namespace yoke {

void PrintTo(const ReplyParts& parts, std::ostream* out);

// Offers the tools `f`, which has an argument of each type, `save(path, text)` and
// `shell(command)`.
ReplyFormat FormatOf(const ChatDialect& dialect, Opening opening = Opening::kMayReason);

struct Reply {
  std::string text;
  bool turn_ended = true;
  std::vector<std::string> stops;
};

// The parser gets what has been decoded before each byte for which `cuts_at(index)` holds. Each
// call's pieces are joined into one.
ReplyParts ParseCut(const ReplyFormat& format, const Reply& reply,
                    const std::function<bool(size_t)>& cuts_at);

// Expects that a cut at any one byte, and cuts at all of them, give the same.
ReplyParts Parse(const ReplyFormat& format, const Reply& reply);
ReplyParts Parse(const ChatDialect& dialect, const std::string& reply);

inline CallPiece Whole(const std::string& name, const std::string& arguments, size_t offset = 0) {
  return {name, offset, arguments, /*is_complete=*/true};
}

}  // namespace yoke
