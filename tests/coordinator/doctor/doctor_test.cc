// The stand-in NVML's four cards on two sockets, with workers that only note how they were started.
#include "coordinator/doctor/doctor.h"

#include <filesystem>
#include <fstream>

#include "coordinator/doctor/checks.h"
#include "coordinator/plan/placement.h"
#include "coordinator/supervisor/probe.h"
#include "coordinator/topology/discover.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::AllOf;
using testing::FailsWith;
using ::testing::HasSubstr;
using ::testing::Not;

class StandInMachineTest : public ::testing::Test {
 protected:
  void SetUp() override {
    root_ = ::testing::TempDir() + "yoke-doctor-XXXXXX";
    ASSERT_NE(mkdtemp(root_.data()), nullptr);
    for (const auto& [bus, node] : {std::pair("17", "0"), {"18", "-1"}, {"b3", "4"}, {"ca", "4"}}) {
      Write(std::string("sys/bus/pci/devices/0000:") + bus + ":00.0/numa_node", node);
    }
    Write("sys/devices/system/node/node0/meminfo", "Node 0 MemFree: 8000000 kB\n");
    Write("sys/devices/system/node/node4/meminfo", "Node 4 MemFree: 8000000 kB\n");
    ASSERT_OK_AND_ASSIGN(
        topology_, DiscoverTopology({.root = root_,
                                     .hwloc_synthetic = "pack:2 numa:1(indexes=0,4) core:4 pu:2",
                                     .nvml_library = STAND_IN_NVML}));
  }

  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) const {
    const std::filesystem::path path = std::filesystem::path(root_) / name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  WorkerOptions Worker(const std::string& script) const {
    Write("worker", "#!/bin/sh\ncd \"$(dirname \"$0\")\"\n" + script);
    std::filesystem::permissions(root_ + "/worker", std::filesystem::perms::owner_all);
    return {.program = root_ + "/worker"};
  }

  std::string Line(const std::string& name) const {
    std::string line;
    std::getline(std::ifstream(root_ + "/" + name), line);
    return line;
  }

  std::string root_;
  v1::Topology topology_;
};

TEST_F(StandInMachineTest, EachWorkerGetsItsCardsUuidCoresAndNode) {
  const WorkerOptions noting = Worker(
      "echo \"$CUDA_VISIBLE_DEVICES $3 $4\" >\"rank$2\"\n"
      "for _ in $(seq 500); do [ -s rank0 ] && [ -s rank1 ] && exit 1; sleep 0.01; done\n");
  const v1::Plan placed =
      PlaceGpuRanks(topology_, {&topology_.gpus(0), &topology_.gpus(2)}, /*shares_machine=*/true);
  EXPECT_THAT(ProbeRanks(placed, noting), FailsWith("rank"));
  EXPECT_EQ(Line("rank0"), "GPU-aa10-0,GPU-bb30-2 0,2 0");
  EXPECT_EQ(Line("rank1"), "GPU-bb30-2,GPU-aa10-0 8,10 4");
}

TEST_F(StandInMachineTest, TheDoctorNamesEachFaultAndItsRemedy) {
  ASSERT_OK_AND_ASSIGN(const v1::MachineReport report,
                       ExamineMachine(topology_, "", Worker("exit 3\n")));
  EXPECT_THAT(DescribeReport(report),
              AllOf(HasSubstr("warning  GPU 1: its NUMA node is unknown"),
                    HasSubstr("/sys/bus/pci/devices/0000:18:00.0/numa_node"),
                    HasSubstr("warning  GPU 3: its PCIe link is only x4"),
                    HasSubstr("FAILED   GPU 2: "), Not(HasSubstr("GPUs 0,2"))));
  EXPECT_THAT(ExamineMachine(topology_, "7"), FailsWith("\"7\" names no usable GPU"));
}

TEST_F(StandInMachineTest, TheDoctorChecksNumaAndLimits) {
  Write("proc/sys/kernel/numa_balancing", "1\n");
  v1::MachineReport report;
  topology_.mutable_nodes(1)->set_free_bytes(0);
  topology_.set_cpu_quota(2);
  *report.mutable_topology() = topology_;
  CheckNuma(root_, report);
  CheckLimits(root_, report);
  EXPECT_THAT(DescribeReport(report),
              AllOf(HasSubstr("NUMA node 4: it has cores, but no memory"),
                    HasSubstr("sysctl kernel.numa_balancing=0"), HasSubstr("2 of the 8 cores"),
                    HasSubstr("/dev/shm: 0 MiB"), HasSubstr("--shm-size")));
}

}  // namespace
}  // namespace yoke
