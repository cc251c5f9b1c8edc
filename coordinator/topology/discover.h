// Reads the machine with hwloc and NVML. Opens no CUDA context. Library: yoke_topology.
#pragma once

#include <optional>
#include <string>

#include "common/base/status.h"
#include "proto/topology.pb.h"

namespace yoke {

// Where discovery looks. Tests describe other machines by changing it.
struct TopologySources {
  // This machine, as this process sees it.
  static TopologySources Host();

  std::string root = "/";       // Holds sys/ and proc/.
  std::string hwloc_synthetic;  // A description for hwloc, in place of the real processors.
  std::string nvml_library = "libnvidia-ml.so.1";
  std::optional<std::string> visible_devices;  // CUDA_VISIBLE_DEVICES.
  // CMAKE_CUDA_ARCHITECTURES, as in "75,90a-real". Empty in a build without CUDA.
  std::string cuda_architectures = "all";
};

// A card that cannot be used is no failure here, since `--devices cpu` does not need it: it is
// recorded in `gpu_problems`, for the planner to report.
absl::StatusOr<v1::Topology> DiscoverTopology(
    const TopologySources& sources = TopologySources::Host());

}  // namespace yoke
