#include "coordinator/topology/discover.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// Two sockets, whose nodes are numbered 0 and 4, each with three cores of two threads.
class DiscoverTest : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string root = ::testing::TempDir() + "yoke-root-XXXXXX";
    ASSERT_NE(mkdtemp(root.data()), nullptr);
    sources_ = {.root = root,
                .hwloc_synthetic = "pack:2 numa:1(indexes=0,4) core:3 pu:2",
                .nvml_library = STAND_IN_NVML};
    Write("sys/devices/system/node/node0/meminfo",
          "Node 0 MemTotal: 65536 kB\nNode 0 MemFree: 1024 kB\nNode 0 Active(anon): 9999 kB\n"
          "Node 0 Active(file): 2048 kB\nNode 0 Inactive(file): 4096 kB\n"
          "Node 0 SReclaimable: 1024 kB\n");
    Write("sys/devices/system/node/node4/meminfo", "Node 4 MemFree: 32768 kB\n");
  }

  void TearDown() override {
    std::filesystem::remove_all(sources_.root);
    unsetenv("STAND_IN_NVML_CASE");
  }

  void Write(const std::string& name, const std::string& text) const {
    const std::filesystem::path path = std::filesystem::path(sources_.root) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  void AddPciDevice(const std::string& bus, const std::string& device_class, int node) const {
    const std::string folder = "sys/bus/pci/devices/0000:" + bus + ":00.0/";
    Write(folder + "vendor", "0x10de\n");
    Write(folder + "class", device_class + "\n");
    Write(folder + "numa_node", std::to_string(node) + "\n");
  }

  v1::Topology Discover(const char* nvml_case = "") const {
    setenv("STAND_IN_NVML_CASE", nvml_case, 1);
    const absl::StatusOr<v1::Topology> topology = DiscoverTopology(sources_);
    EXPECT_OK(topology);
    return topology.value_or(v1::Topology());
  }

  std::vector<int> Visible(const std::string& list) {
    sources_.visible_devices = list;
    const v1::Topology topology = Discover();
    std::vector<int> indices;
    for (const v1::Gpu& gpu : topology.gpus()) indices.push_back(gpu.index());
    return indices;
  }

  TopologySources sources_;
};

TEST_F(DiscoverTest, ListsOneThreadOfEachCoreOnSparseNodes) {
  const v1::Topology topology = Discover();
  ASSERT_EQ(topology.nodes_size(), 2);
  EXPECT_THAT(topology.nodes(0).cpus(), ElementsAre(0, 2, 4));
  EXPECT_EQ(topology.nodes(1).id(), 4);
  EXPECT_THAT(topology.nodes(1).cpus(), ElementsAre(6, 8, 10));
}

TEST_F(DiscoverTest, KeepsANodeWithoutCores) {
  sources_.hwloc_synthetic = "pack:1 [numa] [numa] core:2 pu:1";
  const v1::Topology topology = Discover();
  ASSERT_EQ(topology.nodes_size(), 2);
  EXPECT_THAT(topology.nodes(0).cpus(), ElementsAre(0, 1));
  EXPECT_THAT(topology.nodes(1).cpus(), IsEmpty());
}

TEST_F(DiscoverTest, CountsPageCacheAsFree) {
  const v1::Topology topology = Discover();
  EXPECT_EQ(topology.nodes(0).free_bytes(), 8 * kMib);
  EXPECT_EQ(topology.free_ram_bytes(), 40 * kMib);
  EXPECT_EQ(topology.cpu_quota(), 0);
}

TEST_F(DiscoverTest, TakesTheTightestLimitAmongACgroupsAncestors) {
  Write("proc/self/cgroup", "0::/system.slice/yoke.service\n");
  Write("sys/fs/cgroup/system.slice/yoke.service/memory.max", "max\n");
  Write("sys/fs/cgroup/system.slice/yoke.service/cpu.max", "250000 100000\n");
  Write("sys/fs/cgroup/system.slice/cpu.max", "max 100000\n");
  Write("sys/fs/cgroup/system.slice/memory.max", "10000\n");
  Write("sys/fs/cgroup/system.slice/memory.current", "7000\n");
  Write("sys/fs/cgroup/system.slice/memory.stat",
        "anon 4000\ninactive_file 2000\nactive_file 1000");
  const v1::Topology topology = Discover();
  EXPECT_EQ(topology.free_ram_bytes(), 6000);
  EXPECT_EQ(topology.cpu_quota(), 3);
}

TEST_F(DiscoverTest, ReadsVersionOneCgroupsInsideAContainer) {
  Write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "5000\n");
  Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  const v1::Topology topology = Discover();
  EXPECT_EQ(topology.free_ram_bytes(), 4500);
  EXPECT_EQ(topology.cpu_quota(), 1);
}

TEST_F(DiscoverTest, DescribesUnlikeGpusAndTheirLinks) {
  AddPciDevice("17", "0x030000", 0);
  AddPciDevice("18", "0x030000", -1);
  AddPciDevice("ca", "0x030200", 4);
  const v1::Topology topology = Discover();
  EXPECT_THAT(topology.gpu_problems(), IsEmpty());
  ASSERT_EQ(topology.gpus_size(), 4);
  EXPECT_EQ(topology.gpus(1).ShortDebugString(),
            "index: 1 uuid: \"GPU-aa20-1\" name: \"RTX 4090\" compute_capability: 89 "
            "total_bytes: 25757220864 free_bytes: 9437184000 numa_node: -1 "
            "pci_address: \"0000:18:00.0\" pcie_generation: 4 pcie_width: 16 drives_display: true");
  EXPECT_EQ(topology.gpus(0).numa_node(), 0);
  EXPECT_EQ(topology.gpus(3).numa_node(), 4);
  ASSERT_EQ(topology.links_size(), 6);
  EXPECT_EQ(topology.links(0).ShortDebugString(),
            "second: 1 path: PCIE_PATH_PIX peer_access: PEER_ACCESS_NO");
  EXPECT_EQ(topology.links(1).ShortDebugString(),
            "second: 2 path: PCIE_PATH_PHB nvlinks: 4 peer_access: PEER_ACCESS_YES");
  EXPECT_EQ(topology.links(5).path(), v1::PCIE_PATH_SYS);
}

TEST_F(DiscoverTest, CountsLinksThroughASwitchForEveryPair) {
  const v1::Topology topology = Discover("switch");
  ASSERT_EQ(topology.links_size(), 6);
  for (const v1::GpuLink& link : topology.links()) EXPECT_EQ(link.nvlinks(), 6);
}

TEST_F(DiscoverTest, KeepsGpusWhosePlaceIsHidden) {
  const v1::Topology topology = Discover("sandbox");
  ASSERT_EQ(topology.gpus_size(), 4);
  EXPECT_EQ(topology.gpus(0).numa_node(), -1);
  EXPECT_EQ(topology.links(0).path(), v1::PCIE_PATH_UNKNOWN);
}

TEST_F(DiscoverTest, RespectsCudaVisibleDevices) {
  EXPECT_THAT(Visible("3, 1"), ElementsAre(1, 3));
  EXPECT_THAT(Visible("GPU-bb,0"), ElementsAre(0, 2));
  EXPECT_THAT(Visible("2,GPU-aa,3"), ElementsAre(2)) << "an ambiguous entry ends the list";
  for (const char* none : {"", "-1"}) {
    EXPECT_THAT(Visible(none), IsEmpty());
    EXPECT_THAT(Discover().gpu_problems(), IsEmpty());
  }
  EXPECT_THAT(Visible("7"), IsEmpty());
  EXPECT_THAT(Discover().gpu_problems(), ElementsAre(HasSubstr("CUDA_VISIBLE_DEVICES=7")));
}

TEST_F(DiscoverTest, SaysWhyACardIsLeftOut) {
  const v1::Topology topology = Discover("faulty");
  EXPECT_EQ(topology.gpus_size(), 1);
  EXPECT_THAT(topology.gpu_problems(),
              ElementsAre("GPU 1 does not answer (GPU is lost)", HasSubstr("GPU 2 is in MIG mode"),
                          HasSubstr("GPU 3 (T4) has compute capability 6.1, but")));
  EXPECT_THAT(Discover("mismatch").gpu_problems(), ElementsAre(HasSubstr("version mismatch")));
  sources_.cuda_architectures.clear();
  EXPECT_THAT(Discover().gpus(), IsEmpty());
  EXPECT_THAT(Discover().gpu_problems(), ElementsAre(HasSubstr("built without CUDA")));
}

TEST_F(DiscoverTest, AMissingDriverMattersOnlyIfThereIsACard) {
  AddPciDevice("05", "0x040300", 0);  // Sound.
  EXPECT_THAT(Discover("unloaded").gpu_problems(), IsEmpty());
  sources_.nvml_library = "libnot-installed.so.1";
  EXPECT_THAT(Discover().gpu_problems(), IsEmpty());
  AddPciDevice("17", "0x030000", 0);
  EXPECT_THAT(Discover().gpu_problems(),
              ElementsAre(AllOf(HasSubstr("0000:17:00.0"), HasSubstr("driver is missing"))));
}

TEST(DiscoverHostTest, UsesOnlyAllowedCpus) {
  const std::vector<int> allowed = AllowedCpus();
  ASSERT_OK(SetAllowedCpus({allowed.back()}));
  const absl::StatusOr<v1::Topology> topology = DiscoverTopology();
  ASSERT_OK(SetAllowedCpus(allowed));
  ASSERT_OK(topology);
  std::vector<int> cpus;
  for (const v1::NumaNode& node : topology->nodes()) {
    cpus.insert(cpus.end(), node.cpus().begin(), node.cpus().end());
  }
  EXPECT_THAT(cpus, ElementsAre(allowed.back()));
  EXPECT_GT(topology->free_ram_bytes(), 0);
}

TEST(CpuListTest, UsesTheKernelsNotation) {
  EXPECT_EQ(FormatCpuList({16, 2, 0, 1, 18, 19}), "0-2,16,18-19");
  EXPECT_THAT(*ParseCpuList("16,0-2,1"), ElementsAre(0, 1, 2, 16));
  for (const char* bad : {"", "3-1", "-1", "1-2-3", "a", "0,", "99999999"}) {
    EXPECT_THAT(ParseCpuList(bad), FailsWith("is not a list of CPUs")) << bad;
  }
}

}  // namespace
}  // namespace yoke
