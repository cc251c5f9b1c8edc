// A model's sizes and constants, which its metadata gives.
#pragma once

#include <filesystem>

#include "common/architectures/model_reader.h"
#include "common/architectures/model_spec.h"

namespace yoke {

// Fills in all of `model` but its tensors. What Yoke cannot run fails the reader.
void ReadSettings(ModelReader& reader, ModelSpec& model);

// Fails if a config.json alone shows that Yoke cannot run the model. It needs no weights.
absl::Status CheckConfig(const std::filesystem::path& path);

}  // namespace yoke
