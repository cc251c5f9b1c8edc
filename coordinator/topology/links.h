// How well GPUs are joined.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "proto/topology.pb.h"

namespace yoke {

// Points into a topology. A GPU may appear more than once.
using GpuList = std::vector<const v1::Gpu*>;

struct Link {
  int nvlinks = 0;
  v1::PciePath path = v1::PCIE_PATH_UNKNOWN;
  bool crosses_nodes = false;
  bool lacks_peer_access = false;

  // From 0 for PIX to 4 for SYS, then 5 for SYS between NUMA nodes and for an unknown path.
  int Distance() const;
  // The higher, the better.
  std::tuple<int, int, bool> Merit() const { return {nvlinks, -Distance(), !lacks_peer_access}; }
  // As nvidia-smi has it, such as "NV4" or "PHB". "?" if nothing is known.
  std::string Name() const;
};

Link LinkBetween(const v1::Topology& topology, const v1::Gpu& first, const v1::Gpu& second);

// The link of every two different GPUs.
std::vector<Link> LinksAmong(const v1::Topology& topology, const GpuList& gpus);

// An order that does not depend on how the GPUs are numbered, if the topology says more than that.
bool ComesBefore(const v1::Gpu* first, const v1::Gpu* second);

// Null if there is none.
const v1::Gpu* FindGpu(const v1::Topology& topology, int index);

}  // namespace yoke
