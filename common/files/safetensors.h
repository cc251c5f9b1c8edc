// The safetensors format, and the index of a sharded checkpoint.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>

#include "common/base/status.h"
#include "common/files/tensor.h"

namespace yoke {

// The tensors point into `file`, and must be BF16, F16 or F32. Safe on any bytes.
absl::StatusOr<Tensors> ParseSafetensors(std::span<const std::byte> file);

// Whether the start of a file is too short to show either its whole header or an absurd length.
bool EndsWithinSafetensorsHeader(std::span<const std::byte> start);

// Gives each tensor's shard: the name of a file in the index's own folder.
absl::StatusOr<std::map<std::string, std::string>> ParseSafetensorsIndex(std::string_view text);

}  // namespace yoke
