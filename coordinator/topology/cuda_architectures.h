// Which cards a build has code for.
#pragma once

#include <string>

#include "common/base/status.h"
#include "proto/topology.pb.h"

namespace yoke {

// `architectures` is CMAKE_CUDA_ARCHITECTURES with commas. A failure's message goes after the GPU's
// index, and says which build would run on the card.
absl::Status CheckCompiledFor(const std::string& architectures, const v1::Gpu& gpu);

}  // namespace yoke
