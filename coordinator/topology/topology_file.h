// Reads another machine from a file, for `yoke plan --topology`.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/base/status.h"
#include "proto/machine_report.pb.h"

namespace yoke {

inline constexpr int kMachineReportVersion = 1;

// `text` is Yoke's own dump, hwloc XML, or the output of `nvidia-smi topo -m`. A GPU whose memory
// it does not give gets `gpu_mib`, or a usual size. The result is safe to plan with, whatever the
// text.
absl::StatusOr<v1::MachineReport> ParseMachine(const std::string& text,
                                               std::optional<int64_t> gpu_mib = std::nullopt);

// The same for a file or a pipe. A failure names the path.
absl::StatusOr<v1::MachineReport> ReadMachineFile(const std::string& path,
                                                  std::optional<int64_t> gpu_mib);

}  // namespace yoke
