// The grammar of a whole reply: its reasoning, and then JSON or calls.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "common/status.h"
#include "coordinator/chat/call_layout.h"
#include "coordinator/grammar/grammar.h"

namespace yoke {

struct NamedSchema {
  std::string name;   // A tool's.
  std::string label;  // What a failure calls the schema.
  const nlohmann::ordered_json* schema;
};

struct ReplyShape {
  const NamedSchema* answer = nullptr;  // Null if the text is free.
  std::vector<NamedSchema> tools;
  const CallLayout* layout = nullptr;
  bool needs_call = false;
};

struct ReplyGrammar {
  Grammar grammar;
  Grammar::State answer = Grammar::kNever;
  Grammar::State reasoning = Grammar::kNever;  // Inside it, and so before `answer`.
};

absl::StatusOr<ReplyGrammar> MakeReplyGrammar(const ReplyShape& shape);

}  // namespace yoke
