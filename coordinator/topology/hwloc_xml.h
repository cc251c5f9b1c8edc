// Reads what `lstopo FILE.xml` writes.
#pragma once

#include <string>

#include "common/base/status.h"
#include "proto/topology.pb.h"

namespace yoke {

// `xml` begins with its root element. A node's memory is all that it has, and a GPU's is
// 0 unless the file gives it. hwloc runs in a child process, since damaged XML can crash it; call
// this before starting threads.
absl::StatusOr<v1::Topology> ParseHwlocXml(const std::string& xml);

}  // namespace yoke
