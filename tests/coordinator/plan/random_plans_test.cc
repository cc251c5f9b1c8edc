// What holds for the plan of any machine and any model.
#include <map>
#include <numeric>
#include <random>
#include <set>
#include <utility>

#include "common/base/affinity.h"
#include "common/base/arithmetic.h"
#include "common/model/cache_layout.h"
#include "common/model/sharding.h"
#include "coordinator/plan/planner.h"
#include "coordinator/plan/splits.h"
#include "coordinator/topology/links.h"
#include "tests/coordinator/plan/examples.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::AnyOf;
using testing::FailsWith;

class RandomCase {
 public:
  explicit RandomCase(unsigned seed)
      : random_(seed), model(DrawModel()), topology(DrawMachine()), options(DrawOptions()) {}

  // The same machine with its GPUs in another order.
  v1::Topology Renumbered() {
    std::vector<int> numbers(topology.gpus_size());
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::shuffle(numbers, random_);
    v1::Topology other = topology;
    for (const v1::Gpu& gpu : topology.gpus()) {
      (*other.mutable_gpus(numbers[gpu.index()]) = gpu).set_index(numbers[gpu.index()]);
    }
    for (v1::GpuLink& link : *other.mutable_links()) {
      const auto [first, second] = std::minmax(numbers[link.first()], numbers[link.second()]);
      link.set_first(first);
      link.set_second(second);
    }
    return other;
  }

  int Draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

 private:
  ModelSpec DrawModel() {
    constexpr WeightType kTypes[] = {WeightType::kF16, WeightType::kQ8_0, WeightType::kQ4_K};
    testing::Shape shape{.layers = Draw(1, 12), .type = kTypes[Draw(0, 2)]};
    shape.head_width = 64 * Draw(1, 2);
    do {
      shape.kv_heads = Draw(1, 8);
      shape.heads = shape.kv_heads * Draw(1, 8);
    } while (shape.heads * shape.head_width % CutWeights(shape.type) != 0);
    shape.experts = Draw(0, 1) == 0 ? 0 : Draw(2, 128);
    shape.width = CutWeights(shape.type) * Draw(1, 20);
    shape.vocabulary = Draw(20, Draw(100, 200000));
    shape.trained_context = Draw(1, Draw(100, 300000));
    return testing::ModelOf(shape);
  }

  v1::Topology DrawMachine() {
    const std::vector<int> cores = {Draw(1, 8), Draw(0, 8), Draw(0, 2)};
    v1::Topology machine = testing::Machine(cores, Draw(200, 20000));
    if (Draw(0, 4) == 0) machine.mutable_nodes(Draw(0, 2))->set_free_bytes(0);
    const bool are_alike = Draw(0, 1) == 0;
    for (int i = Draw(0, Draw(0, 8)); i > 0; --i) {
      const int mib = are_alike ? 8000 : Draw(500, 12000);
      testing::AddGpu(machine, mib, Draw(-1, 4));
      if (!are_alike) machine.mutable_gpus()->rbegin()->set_compute_capability(Draw(70, 90));
    }
    for (v1::GpuLink& link : *machine.mutable_links()) {
      link.set_path(static_cast<v1::PciePath>(Draw(v1::PciePath_MIN, v1::PciePath_MAX)));
      link.set_nvlinks(std::max(Draw(-12, 4), 0));
    }
    return machine;
  }

  PlanOptions DrawOptions() {
    PlanOptions drawn;
    if (Draw(0, 1) == 0) drawn.ranks = Draw(1, topology.gpus().empty() ? 8 : topology.gpus_size());
    if (!drawn.ranks) drawn.auto_ranks = Draw(0, 2) == 0;
    if (Draw(0, 2) == 0) drawn.split = kSplits[Draw(0, 2)];
    if (Draw(0, 2) == 0) drawn.context = Draw(1, Draw(1, 200000));
    if (Draw(0, 2) == 0) drawn.parallel = Draw(1, kMaxParallel);
    if (Draw(0, 2) == 0) drawn.vram_mib = Draw(1000, 8000);
    if (Draw(0, 5) == 0) drawn.ram_mib = Draw(100, 4000);
    drawn.auto_cold_node = Draw(0, 2) == 0;
    drawn.exact = Draw(0, 5) == 0;
    return drawn;
  }

  std::mt19937 random_;

 public:
  const ModelSpec model;
  const v1::Topology topology;
  const PlanOptions options;
};

void ExpectEveryExpertHasAHome(const v1::Plan& plan, const v1::ExpertTiers& tiers,
                               const RankLayout& layout) {
  EXPECT_GE(
      tiers.cache().resident_bytes() + tiers.hot_bytes() + tiers.cold_bytes() + tiers.file_bytes(),
      layout.weights.ExpertBytes());
  if (!tiers.has_cache()) return;
  EXPECT_GE(tiers.cache().bytes(), LayOutCache(layout, plan).least_bytes);
  EXPECT_GE(tiers.cache().bytes(), LayOutLoan(layout, plan.step_rows()).bytes);
  EXPECT_FALSE(plan.prompt_options().empty());
}

void ExpectWithinBudgets(const v1::Plan& plan, const RandomCase& drawn) {
  std::map<int, int64_t> gpu_bytes;
  std::map<int, int64_t> node_bytes;
  for (int index = 0; const v1::RankPlan& rank : plan.ranks()) {
    ASSERT_OK_AND_ASSIGN(const RankLayout layout, LayOutRank(drawn.model, plan, index++));
    const int64_t bytes = rank.memory().total_bytes();
    const v1::ExpertTiers& tiers = rank.tiers();
    const int64_t own_bytes = tiers.has_cache() ? LayOutCache(layout, plan).device_bytes : 0;
    const int64_t slot_bytes = tiers.cache().bytes() + tiers.cache().resident_bytes();
    EXPECT_EQ(bytes - rank.memory().runtime_bytes(),
              layout.weights.bytes + layout.working_bytes + layout.page_bytes * plan.kv_pages() +
                  (rank.gpu() < 0 ? tiers.hot_bytes() : own_bytes + slot_bytes));
    if (rank.has_tiers()) ExpectEveryExpertHasAHome(plan, tiers, layout);
    gpu_bytes[rank.gpu()] += bytes;
    node_bytes[rank.numa_node()] += rank.gpu() < 0 ? bytes : tiers.hot_bytes();
    node_bytes[rank.has_cold_node() ? rank.cold_node() : rank.numa_node()] +=
        rank.memory().parked_bytes() + tiers.cold_bytes();
    if (rank.gpu() >= 0 && drawn.options.vram_mib) {
      EXPECT_LE(bytes, *drawn.options.vram_mib * kMib);
    }
  }
  for (const auto& [gpu, bytes] : gpu_bytes) {
    EXPECT_LE(bytes,
              gpu < 0 ? drawn.topology.free_ram_bytes() : drawn.topology.gpus(gpu).free_bytes());
  }
  for (const v1::NumaNode& node : drawn.topology.nodes()) {
    EXPECT_LE(node_bytes[node.id()], node.free_bytes());
  }
  int64_t ram_bytes = 0;
  for (const auto& [node, bytes] : node_bytes) ram_bytes += bytes;
  EXPECT_LE(ram_bytes, drawn.options.ram_mib.value_or(kMaxMib) * kMib);
}

void ExpectNoCoreSharedWhileAnotherIsFree(const v1::Plan& plan, const v1::Topology& topology) {
  std::multiset<int> cpus;
  for (const v1::RankPlan& rank : plan.ranks()) {
    ASSERT_OK_AND_ASSIGN(const std::vector<int> own, ParseCpuList(rank.cpus()));
    cpus.insert(own.begin(), own.end());
  }
  size_t cores = 0;
  for (const v1::NumaNode& node : topology.nodes()) cores += node.cpus_size();
  EXPECT_EQ(std::set(cpus.begin(), cpus.end()).size(), std::min(cpus.size(), cores));
}

// With UUIDs in place of indices, and without the sentences that have indices in them.
std::string Unlabelled(v1::Plan plan, const v1::Topology& topology) {
  std::string ranking;
  for (const v1::Subset& subset : plan.subsets()) {
    std::set<std::string> uuids;
    for (const int gpu : subset.gpus()) uuids.insert(FindGpu(topology, gpu)->uuid());
    ranking += ::testing::PrintToString(uuids) + subset.reason() + "\n";
  }
  for (v1::RankPlan& rank : *plan.mutable_ranks()) rank.clear_gpu();
  plan.clear_subsets();
  plan.clear_left_out();
  return ranking + plan.ShortDebugString();
}

TEST(RandomPlansTest, AreSoundAndDoNotDependOnTheGpusNumbers) {
  int fitted = 0;
  int spilled = 0;
  for (unsigned seed = 0; seed < 400 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomCase drawn(seed);
    const absl::StatusOr<v1::Plan> plan = MakePlan(drawn.topology, drawn.model, drawn.options);
    const v1::Topology renumbered = drawn.Renumbered();
    const absl::StatusOr<v1::Plan> twin = MakePlan(renumbered, drawn.model, drawn.options);
    ASSERT_EQ(plan.status().code(), twin.status().code());
    if (!plan.ok()) {
      EXPECT_THAT(plan, AnyOf(FailsWith("does not fit"), FailsWith("but the model has"),
                              FailsWith("is too full")));
      continue;
    }
    ++fitted;
    spilled += plan->ranks(0).has_tiers() ? 1 : 0;
    EXPECT_OK(CheckCoverage(drawn.model, *plan));
    EXPECT_EQ(plan->context(), drawn.options.context.value_or(plan->context()));
    EXPECT_GE(plan->kv_pages(), DivideUp(plan->context(), kPageTokens));
    EXPECT_LE(plan->kv_pages(), DivideUp(plan->context(), kPageTokens) * plan->parallel());
    EXPECT_GT(plan->prediction().request_seconds(), 0);
    ExpectWithinBudgets(*plan, drawn);
    ExpectNoCoreSharedWhileAnotherIsFree(*plan, drawn.topology);
    EXPECT_EQ(Unlabelled(*plan, drawn.topology), Unlabelled(*twin, renumbered));
  }
  EXPECT_GT(fitted, 250);
  EXPECT_GT(spilled, 10);
}

// Where the default has a draft head, times are comparable only if the other plan has it too.
void ExpectNoSplitIsFaster(const v1::Topology& topology, const ModelSpec& model,
                           const v1::Plan& plan) {
  for (const std::string_view split : kSplits) {
    const absl::StatusOr<v1::Plan> other =
        MakePlan(topology, model, {.split = std::string(split), .context = plan.context()});
    if (!other.ok() || other->draft_head() != plan.draft_head()) continue;
    EXPECT_LE(plan.prediction().request_seconds(), 1.1 * other->prediction().request_seconds())
        << split;
  }
}

// Each case grows its cards, one or all at a time, by steps from 1 MiB to several GiB.
TEST(RandomPlansTest, DefaultsAreTheFastestAndGainContextWithVram) {
  std::map<std::string, int> seen;
  for (unsigned seed = 0; seed < 300 && !HasFailure(); ++seed) {
    RandomCase drawn(seed);
    v1::Topology topology = drawn.topology;
    if (topology.gpus().empty() || topology.gpus_size() > 4) continue;
    ModelSpec model = drawn.model;
    model.trained_context = drawn.Draw(0, 1) == 0 ? 1 << 20 : drawn.Draw(20000, 300000);
    if (drawn.Draw(0, 3) == 0) model = testing::WithDraftHead(model, {.layers = 1, .experts = 8});
    for (v1::Gpu& gpu : *topology.mutable_gpus()) gpu.set_free_bytes(gpu.free_bytes() / 4);
    const int floor = std::min(model.trained_context, 65536);
    int last_context = 0;
    for (int step = 0; step < 12; ++step) {
      SCOPED_TRACE(::testing::Message() << "seed " << seed << ", step " << step);
      const int grown = drawn.Draw(-topology.gpus_size(), topology.gpus_size() - 1);
      const int64_t bytes = kMib * drawn.Draw(1, 16 << drawn.Draw(0, 8));
      for (v1::Gpu& gpu : *topology.mutable_gpus()) {
        if (grown < 0 || grown == gpu.index()) gpu.set_free_bytes(gpu.free_bytes() + bytes);
      }
      const absl::StatusOr<v1::Plan> plan = MakePlan(topology, model, {});
      const int context = plan.ok() ? plan->context() : 0;
      EXPECT_GE(context, std::exchange(last_context, context));
      EXPECT_LE(context, 262144) << "speed must not be given up for more";
      if (!plan.ok()) continue;
      if (context < floor) {
        EXPECT_FALSE(MakePlan(topology, model, {.context = floor}).ok());
      }
      if (step % 3 == 0) ExpectNoSplitIsFaster(topology, model, *plan);
      ++seen[plan->split()];
      ++seen[plan->own_rows() > 0 ? "offloaded" : "resident"];
      ++seen[context < floor ? "short" : context == floor ? "floor" : "long"];
    }
  }
  for (const char* kind : {"tensor", "layer", "offloaded", "resident", "short", "floor", "long"}) {
    EXPECT_GT(seen[kind], 20) << kind;
  }
}

}  // namespace
}  // namespace yoke
