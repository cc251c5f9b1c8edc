#include "coordinator/topology/topology_file.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "coordinator/topology/hwloc_xml.h"
#include "coordinator/topology/report_bounds.h"
#include "coordinator/topology/smi_matrix.h"

namespace yoke {
namespace {

constexpr int64_t kMostFileBytes = 16 * kMib;
constexpr int64_t kUsualGpuMib = 24576;
constexpr int64_t kUsualNodeMib = 131072;

// From the first `opening` to the last `closing`, which drops a prompt, fences and the like.
std::string Between(const std::string& text, const std::string& opening,
                    const std::string& closing) {
  const size_t begin = text.find(opening);
  const size_t end = text.rfind(closing);
  if (begin == std::string::npos) return "";
  return text.substr(begin, end == std::string::npos ? end : end + closing.size() - begin);
}

absl::StatusOr<v1::MachineReport> ParseDump(const std::string& json) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  v1::MachineReport report;
  const auto status = google::protobuf::util::JsonStringToMessage(json, &report, options);
  if (!status.ok()) {
    const std::string reason(status.message());
    return Invalid("this is not a whole dump of `yoke doctor`: %s",
                   reason.substr(0, reason.find('\n')));
  }
  if (report.version() != kMachineReportVersion) {
    return Invalid("the dump has version %d, but this Yoke reads version %d", report.version(),
                   kMachineReportVersion);
  }
  return report;
}

absl::Status AssumeVram(const std::vector<int>& gpu_mib, v1::Topology& topology) {
  if (gpu_mib.size() > 1 && std::ssize(gpu_mib) != topology.gpus_size()) {
    return Invalid(
        "--gpu-mib has %d sizes, but the number of GPUs is %d; give one, or one for each",
        gpu_mib.size(), topology.gpus_size());
  }
  bool assumed = false;
  for (size_t i = 0; v1::Gpu & gpu : *topology.mutable_gpus()) {
    const int64_t mib = gpu_mib.empty() ? kUsualGpuMib : gpu_mib[i++ % gpu_mib.size()];
    if (gpu.total_bytes() > 0 || gpu.free_bytes() > 0) continue;
    gpu.set_total_bytes(mib * kMib);
    gpu.set_free_bytes(gpu.total_bytes());
    gpu.set_memory_assumed(assumed = true);
  }
  if (assumed && gpu_mib.empty()) {
    topology.add_assumptions(
        absl::StrCat("a GPU has ", kUsualGpuMib, " MiB of VRAM (--gpu-mib changes that)"));
  }
  return absl::OkStatus();
}

// Only a dump says what is free, and only a dump knows which cards are too old.
v1::MachineReport AssumeIdle(v1::Topology topology, std::optional<int64_t> ram_mib) {
  const bool has_ram = std::ranges::any_of(
      topology.nodes(), [](const v1::NumaNode& node) { return node.free_bytes() > 0; });
  if (!has_ram && !ram_mib) {
    topology.add_assumptions(absl::StrCat("a NUMA node has ", kUsualNodeMib,
                                          " MiB of RAM (--ram-mib sets the machine's)"));
  }
  const int64_t nodes = topology.nodes_size();
  const int64_t all_bytes = ram_mib.value_or(nodes * kUsualNodeMib) * kMib;
  uint64_t bytes = 0;
  for (int64_t left = nodes; v1::NumaNode & node : *topology.mutable_nodes()) {
    if (!has_ram) node.set_free_bytes((all_bytes - static_cast<int64_t>(bytes)) / left--);
    node.set_memory_assumed(node.free_bytes() > 0);
    bytes += node.free_bytes();
  }
  topology.set_free_ram_bytes(static_cast<int64_t>(bytes));
  for (v1::Gpu& gpu : *topology.mutable_gpus()) gpu.set_memory_assumed(true);
  topology.add_assumptions(
      topology.gpus().empty()
          ? "all memory is free"
          : "all memory is free, and every GPU is new enough and as fast as the others");
  v1::MachineReport report;
  report.set_version(kMachineReportVersion);
  *report.mutable_topology() = std::move(topology);
  return report;
}

absl::StatusOr<v1::MachineReport> ParseAnyFormat(const std::string& text,
                                                 std::optional<int64_t> ram_mib) {
  if (const std::string xml = Between(text, "<topology", "</topology>"); !xml.empty()) {
    ASSIGN_OR_RETURN(v1::Topology topology, ParseHwlocXml(xml + "\n"));
    return AssumeIdle(std::move(topology), ram_mib);
  }
  const std::string json = Between(text, "{", "}");
  if (json.find("\"topology\"") != std::string::npos) return ParseDump(json);
  absl::StatusOr<v1::Topology> topology = ParseSmiMatrix(text);
  if (absl::IsNotFound(topology.status())) {
    return Invalid(
        "this is not a dump of `yoke doctor`, hwloc XML, or the output of `nvidia-smi topo -m`");
  }
  if (!topology.ok()) return topology.status();
  return AssumeIdle(*std::move(topology), ram_mib);
}

}  // namespace

absl::StatusOr<v1::MachineReport> ParseMachine(const std::string& text, const GivenMemory& given) {
  // All three formats are ASCII, so UTF-16 differs only by its zero bytes.
  std::string plain = text;
  std::erase(plain, '\0');
  ASSIGN_OR_RETURN(v1::MachineReport report, ParseAnyFormat(plain, given.ram_mib));
  RETURN_IF_ERROR(AssumeVram(given.gpu_mib, *report.mutable_topology()));
  RETURN_IF_ERROR(CheckBounds(report));
  return report;
}

absl::StatusOr<v1::MachineReport> ReadMachineFile(const std::string& path,
                                                  const GivenMemory& given) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMostFileBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) return absl::ErrnoToStatus(errno, "cannot read " + path);
  if (file.gcount() > kMostFileBytes) {
    return Invalid("%s is larger than %d MiB, so it is no topology", path, kMostFileBytes / kMib);
  }
  text.resize(file.gcount());
  return InFile(path, ParseMachine(text, given));
}

}  // namespace yoke
