// Which tokens keep a reply within its grammar. XGrammar's headers stay behind this one.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/scheduler/request.h"
#include "coordinator/text/tokenizer.h"

namespace yoke {

// What surrounds the part of a reply that the grammar describes.
struct MaskOptions {
  // The reasoning is free text up to the first `reasoning_close` that is not quoted. If the reply
  // does not start in it, only a first token that spells all of `reasoning_open` can open it.
  bool starts_in_reasoning = false;
  std::string reasoning_open;  // Empty if it cannot be opened.
  std::string reasoning_close;
  // Whether a control token that does not end the turn counts as its spelling, or is forbidden.
  bool spells_control_tokens = false;
  // Whether the reply is free text with calls. Then Markdown's code is outside the grammar.
  bool has_prose = false;
  std::string prefix;  // The text that such a reply continues.
};

// A grammar, compiled for one vocabulary. Immutable and cheap to copy; any thread may call it.
class TokenMasks {
 public:
  struct Tables;
  explicit TokenMasks(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

  // Cheap: the work starts with the first mask.
  std::shared_ptr<TokenConstraint> NewSample(MaskOptions options) const;
  size_t size_bytes() const;

 private:
  std::shared_ptr<const Tables> tables_;
};

// For one thread at a time.
class MaskCompiler {
 public:
  // Sorts a copy of the vocabulary.
  explicit MaskCompiler(const Tokenizer& tokenizer);

  // Cannot be interrupted. `keys` are for a KeyTracker.
  absl::StatusOr<TokenMasks> Compile(const std::string& ebnf, std::vector<std::string> keys);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace yoke
