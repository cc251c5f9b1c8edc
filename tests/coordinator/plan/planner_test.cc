#include "coordinator/plan/planner.h"

#include <map>
#include <random>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/affinity.h"
#include "common/architectures/rank_layout.h"
#include "common/architectures/shares.h"
#include "common/arithmetic.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::AddGpu;
using ::testing::AllOf;
using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using testing::Machine;
using testing::ModelOf;
using testing::SetLink;

const ModelSpec& Large() {
  static const ModelSpec model = ModelOf({});
  return model;
}

v1::Topology WithGpus(const std::vector<int64_t>& free_mib) {
  v1::Topology topology = Machine({16});
  for (const int64_t mib : free_mib) AddGpu(topology, mib);
  return topology;
}

// Each rank as "GPU/node/cores".
std::vector<std::string> Seats(const v1::Topology& topology, const PlanOptions& options = {}) {
  const absl::StatusOr<v1::Plan> plan = MakePlan(topology, Large(), options);
  if (!plan.ok()) return {plan.status().ToString()};
  std::vector<std::string> seats;
  for (const v1::RankPlan& rank : plan->ranks()) {
    seats.push_back(absl::StrCat(rank.gpu(), "/", rank.numa_node(), "/", rank.cpus()));
  }
  return seats;
}

int Size(const v1::Range& range) { return range.end() - range.begin(); }

int64_t Bytes(const v1::RankPlan& rank) {
  const v1::MemoryBudget& memory = rank.memory();
  return memory.weight_bytes() + memory.kv_bytes() + memory.working_bytes() +
         memory.runtime_bytes();
}

// The number that a refusal suggests for `option`.
int Suggested(const absl::StatusOr<v1::Plan>& refusal, const std::string& option) {
  const std::string message(refusal.status().message());
  const size_t at = message.find(option, message.find("It would fit with"));
  EXPECT_NE(at, std::string::npos) << message;
  return at == std::string::npos ? 0 : std::stoi(message.substr(at + option.size()));
}

TEST(PlacementTest, CpuRanksDivideTheCores) {
  EXPECT_THAT(Seats(Machine({8}), {.ranks = 2}), ElementsAre("-1/0/0-3", "-1/0/4-7"));
  EXPECT_THAT(Seats(Machine({8})), ElementsAre("-1/0/0-7"));
  EXPECT_THAT(Seats(Machine({4, 0, 4}), {.ranks = 2}), ElementsAre("-1/0/0-3", "-1/4/4-7"));
  EXPECT_THAT(Seats(Machine({4, 4})), ElementsAre("-1/-1/0-7"));
  EXPECT_THAT(Seats(Machine({2}), {.ranks = 3}), ElementsAre("-1/0/0", "-1/0/0", "-1/0/1"));
  v1::Topology rationed = Machine({32});
  rationed.set_cpu_quota(4);
  EXPECT_THAT(Seats(rationed, {.ranks = 2}), ElementsAre("-1/0/0-1", "-1/0/16-17"));
}

TEST(PlacementTest, GpuRanksRunNearTheirCards) {
  v1::Topology topology = Machine({4, 4, 0, 1});
  for (const int node : {2, 0, -1, 4, 6}) AddGpu(topology, 40000, node);
  EXPECT_THAT(Seats(topology, {.devices = "0,1"}), ElementsAre("0/2/4-7", "1/0/0-3"));
  EXPECT_THAT(Seats(topology, {.devices = "2,1"}), ElementsAre("2/2/4-7", "1/0/0-3"));
  EXPECT_THAT(Seats(topology, {.devices = "3"}), ElementsAre("3/0/0-3"));
  EXPECT_THAT(Seats(topology, {.devices = "4, GPU-4a"}), ElementsAre("4/6/8", "4/0/0-3"));
  topology.mutable_nodes(1)->set_free_bytes(0);
  EXPECT_THAT(Seats(topology, {.devices = "0"}), ElementsAre("0/-1/4-7"));
}

TEST(SubsetTest, LinksDecideAmongPairsThatFit) {
  v1::Topology topology = WithGpus({24000, 24000, 24000, 24000});
  SetLink(topology, 0, 1, v1::PCIE_PATH_NODE);
  SetLink(topology, 0, 2, v1::PCIE_PATH_PXB);
  SetLink(topology, 1, 2, v1::PCIE_PATH_PHB);
  SetLink(topology, 1, 3, v1::PCIE_PATH_SYS, 2);
  SetLink(topology, 2, 3, v1::PCIE_PATH_PIX);
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(topology, Large(), {}));
  std::vector<std::string> order;
  for (const v1::Subset& subset : plan.subsets()) order.push_back(absl::StrJoin(subset.gpus(), ""));
  EXPECT_THAT(order, ElementsAre("13", "23", "02", "12", "01", "03", "0", "1", "2", "3"));
  EXPECT_THAT(plan.subsets(0).reason(), HasSubstr("NV2"));
  EXPECT_EQ(plan.ranks(1).gpu_uuid(), "GPU-3abc");
  EXPECT_THAT(DescribePlan(plan, topology), HasSubstr("rank 1: GPU 3 (Card), cores 8-15"));
}

TEST(SubsetTest, FitComesBeforeLinks) {
  v1::Topology topology = WithGpus({8000, 8000, 16000});
  SetLink(topology, 0, 1, v1::PCIE_PATH_PIX, 4);
  SetLink(topology, 1, 2, v1::PCIE_PATH_PHB);
  EXPECT_THAT(Seats(topology), ElementsAre("1/0/0-7", "2/0/8-15"));
  EXPECT_THAT(Seats(WithGpus({300, 24000})), ElementsAre("1/0/0-15"));
}

TEST(SplitTest, CutsExpertsByColumnsOnlyWhereBlocksDivide) {
  const v1::Topology topology = WithGpus({80000, 80000, 80000});
  ASSERT_OK_AND_ASSIGN(const v1::Plan two, MakePlan(topology, Large(), {}));
  EXPECT_EQ(Size(two.ranks(1).layers(0).experts()), 64);
  EXPECT_EQ(Size(two.ranks(1).layers(0).expert_columns()), 768);
  ASSERT_OK_AND_ASSIGN(const v1::Plan three, MakePlan(topology, Large(), {.ranks = 3}));
  EXPECT_EQ(Size(three.ranks(1).layers(0).experts()), 128);
  EXPECT_EQ(Size(three.ranks(1).layers(0).expert_columns()), 256);
}

TEST(SplitTest, ReplicatesKvHeadsOnlyWhenThereAreTooFew) {
  for (const auto& [ranks, copies] : {std::pair{1, 1}, {2, 1}, {3, 1}, {4, 1}, {8, 2}}) {
    ASSERT_OK_AND_ASSIGN(const v1::Plan plan, MakePlan(Machine({24}), Large(), {.ranks = ranks}));
    // Three ranks take turns at holding two of the four.
    const int64_t all_heads_bytes = int64_t{plan.kv_pages()} * kPageTokens * 48 * 4 * 128 * 4;
    for (const v1::RankPlan& rank : plan.ranks()) {
      EXPECT_EQ(rank.memory().kv_bytes(), all_heads_bytes * copies / ranks) << ranks;
    }
  }
}

TEST(SizingTest, TakesOnlyWhatIsNeeded) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan plan,
                       MakePlan(WithGpus({80000}), Large(), {.context = 9000, .parallel = 3}));
  EXPECT_EQ(plan.step_rows(), 8192);
  EXPECT_EQ(plan.kv_pages(), 3 * DivideUp(9000, kPageTokens));
}

TEST(SizingTest, TheContextIsTheTrainedLengthOrTheMostThatFits) {
  ASSERT_OK_AND_ASSIGN(const v1::Plan roomy, MakePlan(WithGpus({80000}), Large(), {}));
  EXPECT_EQ(roomy.context(), 40960);
  EXPECT_EQ(roomy.parallel(), 16);
  ASSERT_OK_AND_ASSIGN(const v1::Plan tight, MakePlan(WithGpus({20480}), Large(), {}));
  EXPECT_LT(tight.context(), 40960);
  EXPECT_GE(tight.step_rows(), 2048);
  EXPECT_GT(Bytes(tight.ranks(0)), 20200 * kMib);
}

TEST(SizingTest, CpuRanksLeaveRoomUnlessTheyAreGivenABudget) {
  const ModelSpec model = ModelOf({.trained_context = 262144});
  const v1::Topology topology = Machine({8}, 32768);
  ASSERT_OK_AND_ASSIGN(const v1::Plan modest, MakePlan(topology, model, {.ranks = 1}));
  EXPECT_LT(Bytes(modest.ranks(0)), 24576 * kMib);
  EXPECT_EQ(modest.step_rows(), 256);
  ASSERT_OK_AND_ASSIGN(const v1::Plan full,
                       MakePlan(topology, model, {.ranks = 1, .ram_mib = 30000}));
  EXPECT_NEAR(static_cast<double>(Bytes(full.ranks(0))) / kMib, 29995, 5);
}

TEST(RefusalTest, SuggestsTheNearestValuesThatFit) {
  const v1::Topology topology = WithGpus({24000});
  const auto plan = [&](int context, int64_t vram_mib) {
    return MakePlan(topology, Large(), {.context = context, .vram_mib = vram_mib});
  };
  const absl::StatusOr<v1::Plan> refusal = plan(40000, 20000);
  EXPECT_THAT(refusal, AllOf(FailsWith("rank 0's --vram-mib 20000"), FailsWith("it needs 2"),
                             FailsWith("only 20971520000 bytes (20000 MiB) are free")));
  EXPECT_OK(plan(Suggested(refusal, "--context"), 20000));
  EXPECT_FALSE(plan(Suggested(refusal, "--context") + 1, 20000).ok());
  EXPECT_OK(plan(40000, Suggested(refusal, "--vram-mib")));
  EXPECT_FALSE(plan(40000, Suggested(refusal, "--vram-mib") - 1).ok());
}

TEST(RefusalTest, SuggestsOtherDevicesButNeverFallsBack) {
  EXPECT_THAT(MakePlan(WithGpus({8000, 8000, 8100}), Large(), {}),
              FailsWith("It would fit with --devices 2,0,1, or with --devices cpu"));
  EXPECT_THAT(MakePlan(WithGpus({19000}), Large(), {.devices = "0,0"}),
              FailsWith("the VRAM of GPU 0"));
  EXPECT_THAT(MakePlan(Machine({4}, 8000), Large(), {}), FailsWith("a smaller quantisation"));

  v1::Topology broken = Machine({4});
  broken.add_gpu_problems("the driver is missing");
  EXPECT_THAT(MakePlan(broken, Large(), {}),
              FailsWith("the driver is missing. To run on the CPU, give --devices cpu"));
  EXPECT_OK(MakePlan(broken, Large(), {.devices = "cpu"}));
}

TEST(RefusalTest, NamesABadOption) {
  const auto plan = [](const PlanOptions& options) {
    return MakePlan(WithGpus({24000, 24000}), Large(), options);
  };
  EXPECT_THAT(plan({.devices = "0,5"}), FailsWith("\"5\" names no usable GPU: 0 is Card"));
  EXPECT_THAT(plan({.devices = "0,"}), FailsWith("\"\" names no usable GPU"));
  EXPECT_THAT(plan({.devices = "GPU-"}), FailsWith("more than one"));
  EXPECT_THAT(plan({.devices = "0", .ranks = 2}), FailsWith("the --devices list has 1"));
  EXPECT_THAT(plan({.ranks = 3}), FailsWith("the number of usable GPUs is 2"));
  EXPECT_THAT(plan({.ranks = 0}), FailsWith("--ranks is 0"));
  EXPECT_THAT(plan({.split = "diagonal"}), FailsWith("must be auto, tensor, layer or expert"));
  EXPECT_THAT(plan({.context = -4}), FailsWith("--context is -4"));
  EXPECT_THAT(plan({.parallel = 1000}), FailsWith("--parallel is 1000"));
  EXPECT_THAT(plan({.ram_mib = int64_t{1} << 60}), FailsWith("--ram-mib is"));
}

void ExpectSound(const v1::Plan& plan, const v1::Topology& topology, const ModelSpec& model,
                 const PlanOptions& options) {
  EXPECT_OK(CheckCoverage(model, plan));
  EXPECT_EQ(plan.context(), options.context.value_or(plan.context()));
  EXPECT_GE(plan.kv_pages(), DivideUp(plan.context(), kPageTokens));
  EXPECT_LE(plan.kv_pages(), DivideUp(plan.context(), kPageTokens) * plan.parallel());
  std::map<int, int64_t> device_bytes;
  std::multiset<int> cpus;
  for (const v1::RankPlan& rank : plan.ranks()) {
    ASSERT_OK_AND_ASSIGN(const RankLayout layout, LayOutRank(model, plan, rank));
    EXPECT_EQ(Bytes(rank) - rank.memory().runtime_bytes(),
              layout.weights.bytes + layout.working_bytes + layout.page_bytes * plan.kv_pages());
    device_bytes[rank.gpu()] += Bytes(rank);
    if (rank.gpu() >= 0 && options.vram_mib) {
      EXPECT_LE(Bytes(rank), *options.vram_mib * kMib);
    }
    ASSERT_OK_AND_ASSIGN(const std::vector<int> own, ParseCpuList(rank.cpus()));
    cpus.insert(own.begin(), own.end());
  }
  for (const auto& [gpu, bytes] : device_bytes) {
    EXPECT_LE(bytes, gpu < 0 ? topology.free_ram_bytes() : topology.gpus(gpu).free_bytes());
  }
  size_t cores = 0;
  for (const v1::NumaNode& node : topology.nodes()) cores += node.cpus_size();
  EXPECT_EQ(std::set(cpus.begin(), cpus.end()).size(), std::min(cpus.size(), cores))
      << "a core is shared while another is free";
}

TEST(PlannerTest, RandomMachinesAndModelsGetSoundPlans) {
  int fitted = 0;
  for (unsigned seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto draw = [&](int low, int high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    constexpr WeightType kTypes[] = {WeightType::kF16, WeightType::kQ8_0, WeightType::kQ4_K};
    testing::Shape shape{.layers = draw(1, 12), .type = kTypes[draw(0, 2)]};
    shape.head_width = 64 * draw(1, 2);
    do {
      shape.kv_heads = draw(1, 8);
      shape.heads = shape.kv_heads * draw(1, 8);
    } while (shape.heads * shape.head_width % CutWeights(shape.type) != 0);
    shape.experts = draw(0, 1) * draw(2, 128);
    shape.width = CutWeights(shape.type) * draw(1, 20);
    shape.vocabulary = draw(20, draw(100, 200000));
    shape.trained_context = draw(1, draw(100, 300000));
    const ModelSpec model = ModelOf(shape);

    v1::Topology topology = Machine({draw(1, 8), draw(0, 8), draw(0, 2)}, draw(200, 20000));
    for (int i = draw(0, 6); i > 0; --i) AddGpu(topology, draw(500, 12000), draw(-1, 4));
    PlanOptions options;
    if (draw(0, 1) == 0)
      options.ranks = draw(1, topology.gpus().empty() ? 8 : topology.gpus_size());
    if (draw(0, 2) == 0) options.context = draw(1, draw(1, 200000));
    if (draw(0, 2) == 0) options.parallel = draw(1, kMaxParallel);
    if (draw(0, 2) == 0) options.vram_mib = draw(1000, 8000);

    const absl::StatusOr<v1::Plan> plan = MakePlan(topology, model, options);
    if (!plan.ok()) {
      EXPECT_THAT(plan, FailsWith("does not fit"));
      continue;
    }
    ++fitted;
    ExpectSound(*plan, topology, model, options);
  }
  EXPECT_GT(fitted, 250);
}

}  // namespace
}  // namespace yoke
