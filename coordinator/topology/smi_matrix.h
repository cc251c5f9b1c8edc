// Reads the output of `nvidia-smi topo -m`, as people paste it.
#pragma once

#include <string>

#include "common/base/status.h"
#include "proto/topology.pb.h"

namespace yoke {

// Takes the first matrix of links in `text`, whatever stands around it. The text says nothing about
// memory, so that is left at 0. Fails with NotFound if there is no matrix, and with
// InvalidArgument, naming the line, if the matrix is damaged.
absl::StatusOr<v1::Topology> ParseSmiMatrix(const std::string& text);

}  // namespace yoke
