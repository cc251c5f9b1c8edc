// The ways in which models write a tool call.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "coordinator/text/cursor.h"
#include "coordinator/text/toolbox.h"

namespace yoke {

// What a template writes. One syntax reads both of Qwen's forms, since its models mix them up.
enum class CallForm : uint8_t { kQwenJson, kQwenTags, kDeepSeek, kLlama };

struct CallSyntax {
  // Reads a call at `in`, with any tags around it. If there is none, `in` stops where that became
  // clear, so that a call which is quoted inside a broken one is not taken for real.
  std::optional<ToolCall> Read(Cursor& in, const Toolbox& tools) const;

  // Whether a token with this spelling is part of the syntax.
  bool Uses(std::string_view token) const;

  CallForm form;
  std::string_view first_byte;  // Of every call.
  // What the template puts before and after a call, or a run of calls. Models may omit either.
  std::string_view open;
  std::string_view close;
  std::optional<ToolCall> (*read_body)(Cursor& in, bool opened, const Toolbox& tools);
};

// All that Yoke knows.
std::span<const CallSyntax> CallSyntaxes();

}  // namespace yoke
