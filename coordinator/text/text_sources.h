// The two places that a tokenizer and a chat template are read from.
#pragma once

#include <filesystem>

#include "common/base/status.h"
#include "common/files/metadata.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/sampling_defaults.h"
#include "coordinator/text/vocabulary.h"

namespace yoke {

struct TextSource {
  Vocabulary vocabulary;
  // Its text is empty if the model has none, and it is an error if the one there is unreadable.
  absl::StatusOr<ChatTemplate::Source> chat_template;
  SamplingDefaults sampling;
};

absl::StatusOr<TextSource> ReadGgufText(const Metadata& metadata);
absl::StatusOr<TextSource> ReadHuggingFaceText(const std::filesystem::path& folder);

}  // namespace yoke
