// The sampling that a model's makers recommend.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/files/metadata.h"

namespace yoke {

// Each value is one that a request could give.
struct SamplingDefaults {
  std::optional<double> temperature;
  std::optional<double> top_k;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<double> repetition_penalty;
  std::vector<int32_t> suppressed;    // Tokens that are never drawn, whatever a request says.
  std::vector<std::string> warnings;  // One for each value that was left out as unusable.
};

// `settings` is a GGUF file's metadata, or a generation_config.json.
SamplingDefaults ReadSamplingDefaults(const Metadata& settings);

}  // namespace yoke
