// Reads another machine from a file, for `yoke plan --topology`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "proto/machine_report.pb.h"

namespace yoke {

inline constexpr int kMachineReportVersion = 1;

// Sizes for the memory that a file does not give. Without them it gets usual ones.
struct GivenMemory {
  std::vector<int> gpu_mib;  // One for all GPUs, or one for each, in the order of their indices.
  std::optional<int64_t> ram_mib;  // Divided evenly among the NUMA nodes.
};

// `text` is Yoke's own dump, hwloc XML, or the output of `nvidia-smi topo -m`. The result is safe
// to plan with, whatever the text.
absl::StatusOr<v1::MachineReport> ParseMachine(const std::string& text,
                                               const GivenMemory& given = {});

// The same for a file or a pipe. A failure names the path.
absl::StatusOr<v1::MachineReport> ReadMachineFile(const std::string& path,
                                                  const GivenMemory& given);

}  // namespace yoke
