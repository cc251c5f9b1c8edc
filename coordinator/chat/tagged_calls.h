// Calls that are written as tags: a block holds calls, and a call holds parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "coordinator/chat/call_reader.h"
#include "coordinator/chat/cursor.h"

namespace yoke {

struct Tag {
  enum class Kind : uint8_t { kBlock, kCall, kParameter, kBlockEnd, kCallEnd, kParameterEnd };

  bool closes() const { return kind >= Kind::kBlockEnd; }

  Kind kind;
  std::string name;                   // Of a call or a parameter.
  ValueForm form = ValueForm::kBare;  // Of a parameter.
};

struct TagSyntax {
  // The next tag, after any white space. If there is none, `in` stays in its place.
  std::optional<Tag> Read(Cursor& in) const;
  // The same, for one kind only.
  std::optional<Tag> Read(Cursor& in, Tag::Kind kind) const;

  // As Read, but may leave `in` anywhere if it fails.
  std::optional<Tag> (*lex)(Cursor& in);
  // Whether a value stands on lines of its own.
  bool pads_values;
  std::string_view block_end, call_end;
};

// For `lex`: a name inside a tag, between `before` and `after`.
std::optional<std::string> ReadTagName(Cursor& in, std::string_view before, std::string_view after);

// Reads a call up to its arguments, with the block's tag before it if there is one. A block may
// also hold a call in JSON, and a call its arguments in JSON. `syntax` must outlive the result.
std::optional<OpenedCall> OpenTaggedCall(Cursor& in, const TagSyntax& syntax);

}  // namespace yoke
