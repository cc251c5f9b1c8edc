#include "coordinator/topology/hwloc_xml.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <csignal>
#include <map>
#include <optional>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "common/base/file_descriptor.h"
#include "coordinator/topology/hwloc_machine.h"

namespace yoke {
namespace {

constexpr int kNvidia = 0x10de;
constexpr int kDisplayClass = 3;
constexpr unsigned kSecondsToParse = 20;

// The info `key` of a PCI device, or of any of the names that drivers have for it.
std::string InfoOf(hwloc_obj_t device, const char* key) {
  if (const char* value = hwloc_obj_get_info_by_name(device, key)) return value;
  for (hwloc_obj_t name = device->io_first_child; name != nullptr; name = name->next_sibling) {
    if (const char* value = hwloc_obj_get_info_by_name(name, key)) return value;
  }
  return "";
}

std::optional<int> NvmlIndex(hwloc_obj_t device) {
  for (hwloc_obj_t each = device->io_first_child; each != nullptr; each = each->next_sibling) {
    const std::string name = each->name == nullptr ? "" : each->name;
    if (int index = 0; name.starts_with("nvml") && absl::SimpleAtoi(name.substr(4), &index)) {
      return index;
    }
  }
  return std::nullopt;
}

std::string AddressOf(hwloc_obj_t device) {
  const auto& pci = device->attr->pcidev;
  return absl::StrFormat("%04x:%02x:%02x.%x", +pci.domain, +pci.bus, +pci.dev, +pci.func);
}

// By nvidia-smi's index. That follows the PCI addresses, unless the file names every card's.
std::map<int, hwloc_obj_t> FindCards(const HwlocMachine& machine) {
  std::vector<hwloc_obj_t> devices = machine.Objects(HWLOC_OBJ_PCI_DEVICE);
  std::erase_if(devices, [](hwloc_obj_t device) {
    const auto& pci = device->attr->pcidev;
    return pci.vendor_id != kNvidia || pci.class_id >> CHAR_BIT != kDisplayClass;
  });
  std::ranges::sort(devices, {}, AddressOf);
  std::map<int, hwloc_obj_t> by_name;
  std::map<int, hwloc_obj_t> by_address;
  for (hwloc_obj_t device : devices) {
    if (const std::optional<int> index = NvmlIndex(device)) by_name[*index] = device;
    by_address.emplace(static_cast<int>(by_address.size()), device);
  }
  return by_name.size() == devices.size() ? by_name : by_address;
}

// A device hangs from the smallest part of the machine that has all its nearby cores.
int NodeOfDevice(const HwlocMachine& machine, hwloc_obj_t device) {
  std::optional<int> node;
  hwloc_obj_t host = hwloc_get_non_io_ancestor_obj(machine.get(), device);
  for (hwloc_obj_t thread : machine.Objects(HWLOC_OBJ_PU)) {
    if (hwloc_bitmap_isincluded(thread->cpuset, host->cpuset) == 0) continue;
    if (node && *node != NodeOf(thread)) return -1;
    node = NodeOf(thread);
  }
  return node.value_or(NodeOf(host));
}

// The link's speed in the file is that of the moment, and an idle card's is low, so it is not read.
v1::Gpu ReadGpu(const HwlocMachine& machine, int index, hwloc_obj_t device) {
  v1::Gpu gpu;
  gpu.set_index(index);
  gpu.set_uuid(InfoOf(device, "NVIDIAUUID"));
  gpu.set_name(InfoOf(device, "GPUModel"));
  if (gpu.name().empty()) gpu.set_name(InfoOf(device, "PCIDevice"));
  gpu.set_pci_address(AddressOf(device));
  gpu.set_numa_node(NodeOfDevice(machine, device));
  for (const char* key : {"OpenCLGlobalMemorySize", "CUDAGlobalMemorySize"}) {
    const std::string size = InfoOf(device, key);  // Later versions add "KiB".
    if (uint32_t kib = 0; absl::SimpleAtoi(size.substr(0, size.find('K')), &kib)) {
      gpu.set_total_bytes(int64_t{kib} * 1024);
    }
  }
  gpu.set_free_bytes(gpu.total_bytes());
  return gpu;
}

std::vector<hwloc_obj_t> BridgesAbove(hwloc_obj_t device) {
  std::vector<hwloc_obj_t> bridges;
  for (hwloc_obj_t up = device->parent; hwloc_obj_type_is_io(up->type) != 0; up = up->parent) {
    bridges.insert(bridges.begin(), up);
  }
  return bridges;
}

// A PCIe switch shows as one bridge with another below it for each port.
v1::PciePath PathBetween(hwloc_obj_t first, hwloc_obj_t second, bool on_one_node) {
  const std::vector<hwloc_obj_t> left = BridgesAbove(first);
  const std::vector<hwloc_obj_t> right = BridgesAbove(second);
  const size_t shared = std::ranges::mismatch(left, right).in1 - left.begin();
  if (shared == 0) return on_one_node ? v1::PCIE_PATH_NODE : v1::PCIE_PATH_SYS;
  if (shared == 1) return v1::PCIE_PATH_PHB;
  return std::max(left.size(), right.size()) <= shared + 1 ? v1::PCIE_PATH_PIX : v1::PCIE_PATH_PXB;
}

// hwloc's table of NVLink bandwidth among GPUs, switches and processors.
class NvLinkTable {
 public:
  explicit NvLinkTable(const HwlocMachine& machine) {
    unsigned count = 1;
    hwloc_distances_s* matrix = nullptr;
    if (hwloc_distances_get_by_name(machine.get(), "NVLinkBandwidth", &count, &matrix, 0) != 0 ||
        count == 0) {
      return;
    }
    const auto device = [&](unsigned index) {
      hwloc_obj_t object = matrix->objs[index];
      return object->type == HWLOC_OBJ_OS_DEVICE ? object->parent : object;
    };
    for (unsigned i = 0; i < matrix->nbobjs * matrix->nbobjs; ++i) {
      links_[device(i / matrix->nbobjs)][device(i % matrix->nbobjs)] = LinksIn(matrix->values[i]);
    }
    hwloc_distances_release(machine.get(), matrix);
  }

  int Between(hwloc_obj_t first, hwloc_obj_t second) { return links_[first][second]; }

  int ToSwitches(hwloc_obj_t card) {
    int links = 0;
    for (const auto& [peer, count] : links_[card]) {
      if (peer->subtype != nullptr && std::string(peer->subtype) == "NVSwitch") links += count;
    }
    return links;
  }

 private:
  // A link has 20,000 MB/s on Pascal, and 25,000 on the cards after it.
  static int LinksIn(uint64_t rate) {
    constexpr uint64_t kMostLinks = 64;
    return static_cast<int>(std::min(rate / (rate % 25000 == 0 ? 25000 : 20000), kMostLinks));
  }

  std::map<hwloc_obj_t, std::map<hwloc_obj_t, int>> links_;
};

v1::Topology ReadMachine(const HwlocMachine& machine) {
  v1::Topology topology;
  for (v1::NumaNode& node : machine.Nodes()) *topology.add_nodes() = std::move(node);
  const std::map<int, hwloc_obj_t> cards = FindCards(machine);
  NvLinkTable nvlinks(machine);
  for (const auto& [index, card] : cards) {
    v1::Gpu gpu = ReadGpu(machine, index, card);
    gpu.set_nvswitch_links(nvlinks.ToSwitches(card));
    for (const v1::Gpu& earlier : topology.gpus()) {
      hwloc_obj_t peer = cards.at(earlier.index());
      v1::GpuLink& link = *topology.add_links();
      link.set_first(earlier.index());
      link.set_second(index);
      link.set_path(PathBetween(peer, card, earlier.numa_node() == gpu.numa_node()));
      link.set_nvlinks(nvlinks.Between(peer, card) +
                       std::min(earlier.nvswitch_links(), gpu.nvswitch_links()));
    }
    *topology.add_gpus() = std::move(gpu);
  }
  return topology;
}

[[noreturn]] void ParseInChild(const std::string& xml, int output) {
  const rlimit no_core_file = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core_file);
  alarm(kSecondsToParse);
  dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
  const absl::StatusOr<HwlocMachine> machine = HwlocMachine::FromXml(xml);
  _exit(machine.ok() && ReadMachine(*machine).SerializeToFileDescriptor(output) ? 0 : 1);
}

absl::Status Unreadable(const std::string& xml) {
  constexpr int kMajor = HWLOC_API_VERSION >> 16;
  const std::string key = "<topology version=\"";
  const size_t at = xml.find(key);
  if (int major = 0; at != std::string::npos &&
                     absl::SimpleAtoi(xml.substr(at + key.size(), 1), &major) && major > kMajor) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "this is hwloc XML of version %d, but Yoke was built with hwloc %s, which cannot read it. "
        "Write it again with `lstopo --export-xml-flags v%d FILE.xml`, or use `yoke doctor --dump`",
        major, HWLOC_VERSION, kMajor));
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "hwloc %s cannot read this XML, which may be damaged or cut short. Write it again with "
      "`lstopo FILE.xml`, or use `yoke doctor --dump`",
      HWLOC_VERSION));
}

}  // namespace

absl::StatusOr<v1::Topology> ParseHwlocXml(const std::string& xml) {
  int ends[2] = {};
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  const FileDescriptor input(ends[0]);
  FileDescriptor output(ends[1]);
  const pid_t child = fork();
  if (child < 0) return absl::ErrnoToStatus(errno, "cannot start a process for hwloc");
  if (child == 0) ParseInChild(xml, output.get());
  output = FileDescriptor();

  v1::Topology topology;
  const bool parsed = topology.ParseFromFileDescriptor(input.get());
  if (!parsed) kill(child, SIGKILL);
  int ending = 0;
  waitpid(child, &ending, 0);
  if (!parsed || ending != 0 || topology.nodes().empty()) return Unreadable(xml);
  return topology;
}

}  // namespace yoke
