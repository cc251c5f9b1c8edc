#include "coordinator/topology/gpus.h"

#include <algorithm>
#include <climits>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "coordinator/topology/claims.h"
#include "coordinator/topology/cuda_architectures.h"
#include "coordinator/topology/gpu_names.h"
#include "coordinator/topology/nvml.h"
#include "coordinator/topology/system_files.h"

namespace yoke {
namespace {

struct Card {
  v1::Gpu gpu;
  Nvml::Device device = nullptr;
  std::vector<std::string> nvlink_peers;  // An address for each direct link.
  absl::Status usable;
};

std::string Address(const Nvml::PciInfo& pci) {
  return absl::StrFormat("%04x:%02x:%02x.0", pci.domain, pci.bus, pci.device);
}

void ReadNvLinks(const Nvml& nvml, Card& card) {
  for (unsigned link = 0; link < Nvml::kMaxNvLinks; ++link) {
    int active = 0;
    if (nvml.GetNvLinkState(card.device, link, &active) != Nvml::kSuccess || active == 0) continue;
    int type = 0;
    Nvml::PciInfo peer{};
    if (nvml.GetNvLinkRemoteType(card.device, link, &type) == Nvml::kSuccess &&
        type == Nvml::kRemoteIsSwitch) {
      card.gpu.set_nvswitch_links(card.gpu.nvswitch_links() + 1);
    } else if (nvml.GetNvLinkRemotePciInfo(card.device, link, &peer) == Nvml::kSuccess) {
      card.nvlink_peers.push_back(Address(peer));
    }
  }
}

// Sandboxes and virtual machines may hide any of this.
void ReadDetails(const Nvml& nvml, const std::string& root, Card& card) {
  const auto ask = [&](auto* function, auto... arguments) {
    unsigned value = 0;
    return function(card.device, arguments..., &value) == Nvml::kSuccess ? static_cast<int>(value)
                                                                         : 0;
  };
  v1::Gpu& gpu = card.gpu;
  gpu.set_numa_node(-1);
  if (Nvml::PciInfo pci{}; nvml.GetPciInfo(card.device, &pci) == Nvml::kSuccess) {
    gpu.set_pci_address(Address(pci));
    gpu.set_numa_node(PciDeviceNode(root, gpu.pci_address()));
  }
  gpu.set_pcie_generation(ask(nvml.GetMaxPcieGeneration));
  const int lanes = ask(nvml.GetPcieWidth);
  gpu.set_pcie_width(lanes > 0 ? lanes : ask(nvml.GetMaxPcieWidth));
  // Data moves on both edges of the clock.
  gpu.set_peak_vram_bytes_per_second(2e6 * ask(nvml.GetMaxClock, Nvml::kMemoryClock) *
                                     ask(nvml.GetMemoryBusWidth) / CHAR_BIT);
  int display = 0;
  gpu.set_drives_display(nvml.GetDisplayActive(card.device, &display) == Nvml::kSuccess &&
                         display != 0);
  gpu.set_claimed(IsClaimed(gpu.uuid()));
  ReadNvLinks(nvml, card);
}

absl::Status CheckModes(const Nvml& nvml, const Card& card) {
  unsigned mig = 0;
  unsigned pending_mig = 0;
  if (nvml.GetMigMode(card.device, &mig, &pending_mig) == Nvml::kSuccess && mig != 0) {
    return absl::FailedPreconditionError("is in MIG mode, but Yoke needs whole GPUs");
  }
  if (int mode = 0; nvml.GetComputeMode(card.device, &mode) == Nvml::kSuccess &&
                    mode == Nvml::kComputeProhibited) {
    return absl::FailedPreconditionError(
        "has the compute mode \"Prohibited\" (`nvidia-smi -c DEFAULT` allows programs on it)");
  }
  return absl::OkStatus();
}

// Fills in as much of `card` as it can, and fails with the reason if the card is of no use.
absl::Status ReadCard(const Nvml& nvml, const TopologySources& sources, Card& card) {
  const auto check = [&](int code) {
    if (code == Nvml::kSuccess) return absl::OkStatus();
    return absl::UnavailableError(absl::StrFormat("does not answer (%s)", nvml.ErrorString(code)));
  };
  v1::Gpu& gpu = card.gpu;
  RETURN_IF_ERROR(check(nvml.GetHandleByIndex(gpu.index(), &card.device)));
  char text[Nvml::kTextBytes] = {};
  RETURN_IF_ERROR(check(nvml.GetUuid(card.device, text, sizeof(text))));
  gpu.set_uuid(text);
  RETURN_IF_ERROR(check(nvml.GetName(card.device, text, sizeof(text))));
  gpu.set_name(text);

  int major = 0;
  int minor = 0;
  RETURN_IF_ERROR(check(nvml.GetComputeCapability(card.device, &major, &minor)));
  gpu.set_compute_capability(major * 10 + minor);
  RETURN_IF_ERROR(CheckCompiledFor(sources.cuda_architectures, gpu));
  RETURN_IF_ERROR(CheckModes(nvml, card));

  Nvml::Memory memory{};
  RETURN_IF_ERROR(check(nvml.GetMemoryInfo(card.device, &memory)));
  gpu.set_total_bytes(static_cast<int64_t>(memory.total));
  gpu.set_free_bytes(static_cast<int64_t>(memory.free));
  ReadDetails(nvml, sources.root, card);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Card>> ReadCards(const Nvml& nvml, const TopologySources& sources) {
  unsigned count = 0;
  if (const int code = nvml.GetCount(&count); code != Nvml::kSuccess) {
    return absl::UnavailableError(
        absl::StrFormat("the NVIDIA driver cannot list its GPUs (%s)", nvml.ErrorString(code)));
  }
  if (count == 0) return absl::NotFoundError("the NVIDIA driver shows no GPU");
  std::vector<Card> cards(count);
  for (int index = 0; Card & card : cards) {
    card.gpu.set_index(index++);
    card.usable = ReadCard(nvml, sources, card);
  }
  return cards;
}

// As in CUDA, the list ends at the first entry that does not name exactly one GPU.
void KeepVisible(const std::string& list, std::vector<Card>& cards, v1::Topology& topology) {
  std::vector<int> visible;
  for (const std::string& name : SplitGpuNames(list)) {
    const auto named = [&](const Card& card) { return NamesGpu(name, card.gpu); };
    if (std::ranges::count_if(cards, named) != 1) break;
    visible.push_back(std::ranges::find_if(cards, named)->gpu.index());
  }
  const auto is_hidden = [&](const Card& card) {
    return std::ranges::count(visible, card.gpu.index()) == 0;
  };
  for (const Card& card : cards) {
    if (is_hidden(card) && card.usable.ok()) *topology.add_hidden_gpus() = card.gpu;
  }
  std::erase_if(cards, is_hidden);
}

v1::GpuLink ReadLink(const Nvml& nvml, const Card& first, const Card& second) {
  v1::GpuLink link;
  link.set_first(first.gpu.index());
  link.set_second(second.gpu.index());
  int level = 0;
  if (nvml.GetCommonAncestor(first.device, second.device, &level) == Nvml::kSuccess) {
    link.set_path(static_cast<v1::PciePath>(
        std::clamp<int>(level / 10, v1::PCIE_PATH_PIX, v1::PCIE_PATH_SYS)));
  }
  link.set_nvlinks(
      static_cast<int>(std::ranges::count(first.nvlink_peers, second.gpu.pci_address())) +
      std::min(first.gpu.nvswitch_links(), second.gpu.nvswitch_links()));
  int status = 0;
  if (nvml.GetPeerStatus(first.device, second.device, Nvml::kPeerReads, &status) ==
          Nvml::kSuccess &&
      status != Nvml::kPeerStatusUnknown) {
    link.set_peer_access(status == Nvml::kPeerStatusOk ? v1::PEER_ACCESS_YES : v1::PEER_ACCESS_NO);
  }
  return link;
}

absl::Status AddGpus(const TopologySources& sources, v1::Topology& topology) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Nvml> nvml, Nvml::Open(sources.nvml_library));
  ASSIGN_OR_RETURN(std::vector<Card> cards, ReadCards(*nvml, sources));
  if (sources.cuda_architectures.empty()) {
    return absl::FailedPreconditionError(
        "this machine has an NVIDIA GPU, but Yoke was built without CUDA (install the CUDA toolkit "
        "and NCCL, then build with -DYOKE_CUDA=ON)");
  }
  if (sources.visible_devices) {
    KeepVisible(*sources.visible_devices, cards, topology);
    if (cards.empty()) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "CUDA_VISIBLE_DEVICES=%s leaves none of this machine's GPUs", *sources.visible_devices));
    }
  }
  for (const Card& card : cards) {
    if (card.usable.ok()) continue;
    topology.add_gpu_problems(
        absl::StrFormat("GPU %d %s", card.gpu.index(), card.usable.message()));
  }
  std::erase_if(cards, [](const Card& card) { return !card.usable.ok(); });
  for (size_t first = 0; first < cards.size(); ++first) {
    *topology.add_gpus() = cards[first].gpu;
    for (size_t second = first + 1; second < cards.size(); ++second) {
      *topology.add_links() = ReadLink(*nvml, cards[first], cards[second]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

void DiscoverGpus(const TopologySources& sources, v1::Topology& topology) {
  // These are the customary ways to hide every GPU on purpose.
  if (sources.visible_devices == "" || sources.visible_devices == "-1") return;

  const absl::Status status = AddGpus(sources, topology);
  if (absl::IsNotFound(status)) {
    const std::vector<std::string> cards = NvidiaCardAddresses(sources.root);
    if (cards.empty()) return;
    topology.add_gpu_problems(absl::StrFormat("there is an NVIDIA card at PCI address %s, but %s",
                                              absl::StrJoin(cards, " and "), status.message()));
  } else if (!status.ok()) {
    topology.add_gpu_problems(std::string(status.message()));
  }
}

}  // namespace yoke
