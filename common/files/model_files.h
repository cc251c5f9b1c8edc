// The files of a model, whatever their format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "common/base/status.h"
#include "common/files/mapped_file.h"
#include "common/files/metadata.h"
#include "common/files/tensor.h"

namespace yoke {

enum class ModelFormat : uint8_t { kGguf, kHuggingFace };

// Any number of threads may read one.
struct ModelFiles {
  ModelFormat format = ModelFormat::kGguf;
  // The first part of a GGUF model, or the folder, where the tokenizer's files lie too.
  std::filesystem::path path;
  // The GGUF key-value pairs, tokenizer included, or config.json.
  Metadata metadata;
  // generation_config.json; empty if there is none, and for GGUF.
  Metadata generation;
  Tensors tensors;
  std::vector<MappedFile> mappings;                   // What the tensors point into.
  std::vector<std::filesystem::path> settings_paths;  // The other files that were read.
};

// Opens a GGUF file, or any part of a split one, or a Hugging Face folder. Reads only headers, and
// checks that every tensor lies within its file. A failure names the file and the cause.
absl::StatusOr<ModelFiles> OpenModelFiles(const std::filesystem::path& path);

}  // namespace yoke
