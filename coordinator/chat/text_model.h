// Everything that a model's files say about text.
#pragma once

#include <optional>
#include <string>

#include "common/base/status.h"
#include "coordinator/chat/marker_guard.h"
#include "coordinator/chat/template_traits.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/sampling_defaults.h"
#include "coordinator/text/tokenizer.h"

namespace yoke {

struct TextModel {
  Tokenizer tokenizer;
  // FailedPrecondition, worded for a client, if the model has no template or a broken one. Such a
  // model still serves completions.
  absl::StatusOr<ChatTemplate> chat_template;
  TemplateTraits traits = chat_template.ok() ? FindTraits(*chat_template) : TemplateTraits();
  Markers markers{tokenizer, chat_template};
  SamplingDefaults sampling;
};

// Fails, naming `path`, unless that holds a template which parses.
absl::StatusOr<std::string> ReadTemplateFile(const std::string& path);

// `path` is a GGUF file (any part of a split one) or a Hugging Face folder. No weights are read.
// A tokenizer that is not byte-level BPE, or has an unknown step, fails with Unimplemented.
// `template_text` takes the place of the model's templates.
absl::StatusOr<TextModel> LoadTextModel(const std::string& path,
                                        const std::optional<std::string>& template_text = {});

}  // namespace yoke
