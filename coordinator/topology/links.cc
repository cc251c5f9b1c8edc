#include "coordinator/topology/links.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace yoke {

int Link::Distance() const {
  constexpr int kFarthest = v1::PCIE_PATH_SYS;
  if (path == v1::PCIE_PATH_UNKNOWN) return kFarthest;
  // Some machines call every path SYS, even within a node.
  return path == v1::PCIE_PATH_SYS && crosses_nodes ? kFarthest : path - v1::PCIE_PATH_PIX;
}

std::string Link::Name() const {
  if (nvlinks > 0) return absl::StrCat("NV", nvlinks);
  if (path == v1::PCIE_PATH_UNKNOWN) return "?";
  return v1::PciePath_Name(path).substr(sizeof("PCIE_PATH"));
}

Link LinkBetween(const v1::Topology& topology, const v1::Gpu& first, const v1::Gpu& second) {
  Link link{.crosses_nodes = first.numa_node() != second.numa_node()};
  const int low = std::min(first.index(), second.index());
  const int high = std::max(first.index(), second.index());
  for (const v1::GpuLink& each : topology.links()) {
    if (each.first() != low || each.second() != high) continue;
    link.nvlinks = each.nvlinks();
    link.path = each.path();
    link.lacks_peer_access = each.peer_access() == v1::PEER_ACCESS_NO;
    break;
  }
  return link;
}

std::vector<Link> LinksAmong(const v1::Topology& topology, const GpuList& gpus) {
  std::vector<Link> links;
  for (const v1::Gpu* first : gpus) {
    for (const v1::Gpu* second : gpus) {
      if (first->index() < second->index()) links.push_back(LinkBetween(topology, *first, *second));
    }
  }
  return links;
}

bool ComesBefore(const v1::Gpu* first, const v1::Gpu* second) {
  const auto key = [](const v1::Gpu& gpu) {
    return std::tuple<const std::string&, const std::string&, int>(gpu.pci_address(), gpu.uuid(),
                                                                   gpu.index());
  };
  return key(*first) < key(*second);
}

const v1::Gpu* FindGpu(const v1::Topology& topology, int index) {
  const auto gpu = std::ranges::find(topology.gpus(), index, &v1::Gpu::index);
  return gpu == topology.gpus().end() ? nullptr : &*gpu;
}

}  // namespace yoke
