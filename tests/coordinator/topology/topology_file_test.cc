#include "coordinator/topology/topology_file.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/base/arithmetic.h"
#include "coordinator/topology/links.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;

constexpr const char* kMatrix =
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tNV2\tSYS\tPIX\t0-3,8-11\t0\t\tN/A\n"
    "GPU1\tNV2\t X \tSYS\tPXB\t0-3,8-11\t0\t\tN/A\n"
    "GPU2\tSYS\tSYS\t X \tSYS\t4-7,12-15\t3\t\tN/A\n"
    "NIC0\tPIX\tPXB\tSYS\t X \n"
    "\nLegend:\n\n  X    = Self\n  SYS  = Between NUMA nodes\n";

std::string Card(int bus) {
  return absl::StrCat(R"(<object type="PCIDev" pci_busid="0000:)", bus,
                      R"(:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1"/>)", "\n");
}

std::string Bridge(int bus, int first, int last, const std::string& below) {
  const std::string upstream =
      bus < 0 ? R"(bridge_type="0-1")"
              : absl::StrCat(R"(bridge_type="1-1" pci_busid="0000:)", bus,
                             R"(:00.0" pci_type="0604 [8086:2030] [0000:0000] 04")");
  return absl::StrCat(R"(<object type="Bridge" )", upstream, R"( depth="0" bridge_pci="0000:[)",
                      first, "-", last, "]\">\n", below, "</object>\n");
}

std::string Object(const char* type, int index, int cpus, int nodes, const std::string& inside,
                   const char* more = "") {
  return absl::StrCat("<object type=\"", type, "\" os_index=\"", index, "\" cpuset=\"0x", cpus,
                      "\" complete_cpuset=\"0x", cpus, "\" nodeset=\"0x", nodes,
                      "\" complete_nodeset=\"0x", nodes, "\"", more, ">\n", inside, "</object>\n");
}

// Two sockets of one core. The first has two cards on a switch, and a third on its own root port.
std::string Xml() {
  const auto socket = [](int index, const std::string& devices) {
    const int bit = 1 << index;
    return Object("Package", index, bit, bit,
                  Object("NUMANode", index, bit, bit, "", R"( local_memory="1073741824")") +
                      Object("Core", index, bit, bit, Object("PU", index, bit, bit, "")) + devices);
  };
  const std::string pair =
      Bridge(11, 12, 14, Bridge(12, 13, 13, Card(13)) + Bridge(12, 14, 14, Card(14)));
  return "<topology version=\"2.0\">\n" +
         Object("Machine", 0, 3, 3,
                socket(0, Bridge(-1, 10, 15,
                                 Bridge(10, 11, 14, pair) + Bridge(10, 15, 15, Card(15)))) +
                    socket(1, Bridge(-1, 80, 81, Bridge(80, 81, 81, Card(81)))),
                R"( allowed_cpuset="0x3" allowed_nodeset="0x3")") +
         "</topology>\n";
}

std::vector<std::string> LinkNames(const v1::Topology& topology) {
  GpuList gpus;
  for (const v1::Gpu& gpu : topology.gpus()) gpus.push_back(&gpu);
  std::vector<std::string> names;
  for (const Link& link : LinksAmong(topology, gpus)) names.push_back(link.Name());
  return names;
}

std::string Parsed(const std::string& text) {
  const absl::StatusOr<v1::MachineReport> report = ParseMachine(text);
  return report.ok() ? report->DebugString() : report.status().ToString();
}

TEST(MatrixTest, GivesLinksNodesAndOneThreadOfEachCore) {
  ASSERT_OK_AND_ASSIGN(const v1::MachineReport report, ParseMachine(kMatrix, {{11000}}));
  const v1::Topology& topology = report.topology();
  EXPECT_THAT(LinkNames(topology), ElementsAre("NV2", "SYS", "SYS"));
  EXPECT_EQ(topology.gpus(2).numa_node(), 3);
  EXPECT_EQ(topology.gpus(2).free_bytes(), 11000 * kMib);
  ASSERT_EQ(topology.nodes_size(), 2);
  EXPECT_THAT(topology.nodes(1).cpus(), ElementsAre(4, 5, 6, 7));
}

TEST(MatrixTest, SurvivesPasting) {
  const std::string matrix = kMatrix;
  const std::string peers = "\tGPU0\tGPU1\nGPU0\tX\tNS\nGPU1\tNS\tX\n";
  std::string utf16 = "\xff\xfe";
  for (const char c : matrix) utf16 += std::string{c, '\0'};
  for (const std::string& pasted :
       {absl::StrReplaceAll(matrix, {{"\n", "\r\n"}}), absl::StrReplaceAll(matrix, {{"\t", "  "}}),
        absl::StrReplaceAll(matrix, {{"\x1b", ""}}), absl::StrReplaceAll(matrix, {{"\n", "\n> "}}),
        absl::StrReplaceAll(matrix, {{"\t", " | "}}),
        absl::StrReplaceAll(matrix, {{"\t0-3", "\n0-3"}}),
        "me@gpu1:~$ nvidia-smi topo -m\n" + matrix, "GPU0 is slow:\n```text\n" + matrix + "```\n",
        peers + matrix, matrix + peers,
        matrix.substr(0, matrix.find("NIC0\tPIX")) + "\n2024-05-01\n",
        absl::StrReplaceAll(matrix, {{",8", ", 8"}}),
        absl::StrReplaceAll(matrix, {{"8-11", "8-11,..."}, {"\t3\t", "\t3-4\t"}}), utf16}) {
    EXPECT_EQ(Parsed(pasted), Parsed(matrix)) << pasted;
  }
}

TEST(MatrixTest, AnOldDriversAffinitiesStandForNodes) {
  ASSERT_OK_AND_ASSIGN(const v1::MachineReport report,
                       ParseMachine("GPU0 GPU1 CPU Affinity\nGPU0 X SOC 4-7\nGPU1 SOC X 0-3\n"));
  EXPECT_THAT(LinkNames(report.topology()), ElementsAre("SYS"));
  EXPECT_EQ(report.topology().gpus(0).numa_node(), 1);
}

TEST(MatrixTest, NamesTheDamage) {
  const std::string matrix = kMatrix;
  EXPECT_THAT(ParseMachine(matrix.substr(0, matrix.find("GPU2\tSYS"))),
              FailsWith("names GPU2, but it has no row"));
  EXPECT_THAT(ParseMachine(absl::StrReplaceAll(matrix, {{"GPU1\tNV2", "GPU1\tPHB"}})),
              FailsWith("line 3: the row of GPU1 has PHB for GPU0"));
  EXPECT_THAT(ParseMachine(absl::StrReplaceAll(matrix, {{"4-7", "7-4"}})),
              FailsWith("the CPU affinity 7-4"));
  EXPECT_THAT(ParseMachine(absl::StrReplaceAll(matrix, {{"GPU1\tNV2", "GPU1\tC2C"}})),
              FailsWith("the row of GPU1 has the unknown link C2C"));
  EXPECT_THAT(ParseMachine("GPU0 X PIX SYS\nGPU1 PIX X NV4\n"), FailsWith("a GPU that has no row"));
  EXPECT_THAT(ParseMachine(""), FailsWith("this is not a dump"));
}

TEST(XmlTest, FindsCardsTheirNodesAndPaths) {
  ASSERT_OK_AND_ASSIGN(const v1::MachineReport report, ParseMachine(Xml()));
  const v1::Topology& topology = report.topology();
  EXPECT_THAT(LinkNames(topology),
              ::testing::UnorderedElementsAre("PIX", "PHB", "PHB", "SYS", "SYS", "SYS"));
  EXPECT_EQ(LinkBetween(topology, topology.gpus(0), topology.gpus(1)).Name(), "PIX");
  EXPECT_EQ(topology.gpus(2).numa_node(), 0);
  EXPECT_EQ(topology.gpus(3).numa_node(), 1);
  EXPECT_EQ(topology.free_ram_bytes(), 2048 * kMib);
}

TEST(XmlTest, SaysWhyItCannotBeRead) {
  EXPECT_THAT(ParseMachine(Xml().substr(0, 700)), FailsWith("damaged or cut short"));
  EXPECT_THAT(ParseMachine(absl::StrReplaceAll(Xml(), {{"\"2.0\"", "\"9.0\""}})),
              FailsWith("XML of version 9"));
}

TEST(DumpTest, ChecksItsVersionAndItsValues) {
  const auto dump = [](int version, const std::string& gpus) {
    return ParseMachine(absl::StrCat(R"({"version": )", version, R"(, "later_field": 1, "topology":
        {"nodes": [{"cpus": [0]}], "gpus": [)",
                                     gpus, "]}}"));
  };
  EXPECT_OK(dump(1, R"({"index": 3})"));
  EXPECT_THAT(dump(2, ""), FailsWith("the dump has version 2"));
  EXPECT_THAT(dump(1, "{}, {}"), FailsWith("index"));
  EXPECT_THAT(dump(1, R"({"free_bytes": -5, "total_bytes": 9})"), FailsWith("free_bytes"));
  EXPECT_THAT(dump(1, "{"), FailsWith("not a whole dump"));
}

TEST(MachineFileTest, DamagedTextGivesAMachineOrAReason) {
  std::mt19937 random(1);
  for (int round = 0; round < 600; ++round) {
    std::string text = round % 10 == 0 ? Xml() : kMatrix;
    for (int edit = 0; edit < 3; ++edit) {
      text.replace(random() % text.size(), random() % 4, text.substr(random() % text.size(), 3));
    }
    const absl::StatusOr<v1::MachineReport> report = ParseMachine(text);
    EXPECT_TRUE(report.ok() ? report->topology().nodes_size() > 0
                            : absl::IsInvalidArgument(report.status()))
        << text;
  }
}

}  // namespace
}  // namespace yoke
