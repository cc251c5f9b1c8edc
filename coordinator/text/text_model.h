// Everything that a model's files say about text.
#pragma once

#include <string>

#include "common/status.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/tokenizer.h"

namespace yoke {

struct TextModel {
  Tokenizer tokenizer;
  // FailedPrecondition, worded for a client, if the model has no template or a broken one. Such a
  // model still serves completions.
  absl::StatusOr<ChatTemplate> chat_template;
};

// `path` is a GGUF file (any part of a split one) or a Hugging Face folder. No weights are read.
// A tokenizer that is not byte-level BPE, or has an unknown step, fails with Unimplemented.
absl::StatusOr<TextModel> LoadTextModel(const std::string& path);

}  // namespace yoke
