// A chat dialect: how one family of models marks its reasoning and writes its tool calls.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string_view>

#include "coordinator/chat/call_layout.h"
#include "coordinator/chat/call_reader.h"
#include "coordinator/chat/cursor.h"
#include "coordinator/chat/tagged_calls.h"

namespace yoke {

struct ReasoningMarkers {
  std::string_view open = "<think>";
  std::string_view close = "</think>";
  // `close` with the white space that the model would put around it.
  std::string_view ending = "\n</think>\n\n";
  std::string_view label;  // A word that follows `open`, and is no part of the reasoning.
};

struct ChatDialect {
  bool has_calls() const { return open_call != nullptr; }
  // Whether a token with this spelling is part of how a call or a header is written.
  bool Uses(std::string_view token) const;

  ReasoningMarkers reasoning;
  // Where a reply is a run of messages, what each starts with. The prompt has that of the first.
  std::string_view message_start;

  // Recognises a template of this dialect. `chat` is its rendering of a conversation whose last
  // reply starts at `reply` and makes one call. Returns where that call starts, or npos.
  size_t (*find_call)(std::string_view chat, size_t reply) = nullptr;
  // Optional. Reshapes the template's variables to what only this dialect's templates need.
  void (*adapt_variables)(nlohmann::ordered_json& variables) = nullptr;

  // The streaming parser. Reads a call at `in` up to its arguments. If there is none, `in` stops
  // after what cannot hold one either.
  std::optional<OpenedCall> (*open_call)(Cursor& in, const Toolbox& tools) = nullptr;
  const TagSyntax* tags = nullptr;  // Null if calls have no tags.
  // With `message_start`: moves past a message's header or its end, if one comes next.
  bool (*skip_header)(Cursor& in) = nullptr;

  // The grammar.
  CallLayout layout;
};

// These are in dialects/.
extern const ChatDialect kQwenJson, kQwenTags, kDsml, kSpacedDsml, kGlm, kGemma, kHarmony, kLlama3;
std::span<const ChatDialect* const> Dialects();

// For a template that writes no calls in any of those.
inline constexpr ChatDialect kWithoutCalls;

}  // namespace yoke
