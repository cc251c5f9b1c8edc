// The grammar of a reply after its reasoning: JSON, calls, or text with calls.
#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/chat/call_layout.h"
#include "coordinator/grammar/schema.h"

namespace yoke {

struct CallableTool {
  std::string name;
  const SchemaDocument* schema = nullptr;  // Null if any arguments will do.
  bool is_strict = false;                  // Then a schema that allows no arguments is an error.
};

struct ReplyShape {
  const SchemaDocument* answer = nullptr;  // Null if the text is free.
  const CallLayout* layout = nullptr;      // Null if nothing is read as a call.
  std::vector<CallableTool> tools;         // With a layout and none of these, no call can open.
  std::vector<std::string> ruled_out;      // The names of other tools that the model sees.
  bool shows_answer_names = false;         // Whether the prompt names the required properties.
  bool needs_call = false;
  bool follows_reasoning = false;  // Whether it may, so that line breaks can come first.
};

struct ReplyGrammar {
  std::string ebnf;
  std::vector<std::string> keys;  // For a KeyTracker. Empty if none is needed, or can be used.
};

// Keeps within a fixed limit on the cost of compiling it: a large schema gets a coarser grammar.
// Fails with InvalidArgument if a schema allows no value.
absl::StatusOr<ReplyGrammar> MakeReplyGrammar(const ReplyShape& shape);

}  // namespace yoke
