#include "coordinator/plan/subsets.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "coordinator/plan/cold_nodes.h"
#include "coordinator/plan/fitting.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/splits.h"

namespace yoke {
namespace {

struct Candidate {
  GpuList gpus;
  v1::Plan placed;
  std::vector<Link> links;  // Weakest first.
  int64_t free_bytes = 0;
  int displays = 0;
  int local_ranks = 0;  // Whose cores and memory are on their card's node.
  int cores = 0;
  bool is_on_cold_node = false;
  std::optional<Standing> standing;  // Not set if the model does not fit.
  int64_t offloaded_bytes = 0;
  double seconds = 0;
  double cost = 0;

  auto Merit() const {
    std::vector<decltype(links[0].Merit())> merits(links.size());
    std::ranges::transform(links, merits.begin(), &Link::Merit);
    // Of sets that cannot work, the nearest miss makes the most useful refusal.
    const int64_t nearness = standing ? 0 : free_bytes;
    return std::tuple(standing, nearness, -cost, merits, local_ranks, -displays, free_bytes, cores);
  }
};

Candidate Evaluate(const PlanInputs& inputs, bool uses_cold_node, const GpuList& gpus,
                   int context = 0) {
  Candidate candidate{gpus, PlaceGpuRanks(inputs.topology, gpus, inputs.options.shares_machine),
                      LinksAmong(inputs.topology, gpus)};
  candidate.placed.set_context(context);
  std::ranges::sort(candidate.links, {},
                    [](const Link& link) { return std::pair(link.Merit(), link.Name()); });
  for (const v1::Gpu* gpu : std::set(gpus.begin(), gpus.end())) {
    candidate.free_bytes += gpu->free_bytes();
    candidate.displays += gpu->drives_display() ? 1 : 0;
  }
  candidate.is_on_cold_node = AllRunOnColdNode(inputs.options, candidate.placed);
  if (candidate.is_on_cold_node) return candidate;
  const absl::StatusOr<v1::Plan> plan =
      FitModel(uses_cold_node ? inputs : inputs.WithoutColdNode(), candidate.placed);
  if (!plan.ok()) return candidate;
  for (const v1::RankPlan& rank : plan->ranks()) {
    const int node = FindGpu(inputs.topology, rank.gpu())->numa_node();
    candidate.local_ranks += node >= 0 && node == rank.numa_node() ? 1 : 0;
    candidate.cores += CoresOf(rank);
    const v1::MemoryBudget& memory = rank.memory();
    candidate.offloaded_bytes += memory.spilled_ram_bytes() + memory.spilled_file_bytes();
  }
  candidate.standing = StandingOf(inputs.topology, *plan);
  candidate.seconds = plan->prediction().request_seconds();
  candidate.cost = CostOf(*plan);
  return candidate;
}

// Naming such a split would fall back to one card, which must not beat the default.
bool LacksASplit(PlanInputs inputs, const Candidate& set) {
  inputs.options.context = std::get<1>(*set.standing);
  return std::ranges::any_of(kSplits, [&](std::string_view split) {
    inputs.options.split = split;
    return CheckSplit(inputs.model, split, 1).ok() && !FitModel(inputs, set.placed).ok();
  });
}

// Best first.
std::vector<Candidate> Compare(const PlanInputs& inputs, bool uses_cold_node,
                               const std::vector<GpuList>& sets,
                               const std::vector<GpuList>& fallbacks) {
  std::vector<Candidate> all;
  for (const auto* list : {&sets, &fallbacks}) {
    for (const GpuList& gpus : *list) all.push_back(Evaluate(inputs, uses_cold_node, gpus));
  }
  const Standing top =
      std::ranges::max(all, {}, &Candidate::standing).standing.value_or(Standing());
  for (Candidate& each : all) {
    if (each.standing && std::get<1>(*each.standing) < std::get<1>(top)) {
      each = Evaluate(inputs, uses_cold_node, each.gpus, std::get<1>(top));
    }
  }
  const Candidate best =
      *std::ranges::max_element(all.begin(), all.begin() + std::ssize(sets), {}, &Candidate::Merit);
  std::erase_if(all, [&](const Candidate& each) {
    if (each.gpus.size() == best.gpus.size() || each.standing > best.standing) return false;
    return !each.standing || each.standing < best.standing || each.cost >= best.cost ||
           inputs.options.split != "auto" || !LacksASplit(inputs.WithoutColdNode(), best);
  });
  std::ranges::stable_sort(all, std::greater(), &Candidate::Merit);
  return all;
}

std::string DescribeFit(const Candidate& candidate) {
  if (candidate.is_on_cold_node) return "lies wholly on the cold node";
  if (!candidate.standing) return "does not fit";
  const std::string context = absl::StrCat(" with a context of ", std::get<1>(*candidate.standing));
  if (candidate.offloaded_bytes == 0) return "fits" + context;
  std::set<int> nodes;
  for (const v1::Gpu* gpu : candidate.gpus) nodes.insert(gpu->numa_node());
  return absl::StrFormat("offloads %d MiB of experts to %d NUMA node%s%s",
                         DivideUp(candidate.offloaded_bytes, kMib), nodes.size(),
                         nodes.size() == 1 ? "" : "s", context);
}

std::string DescribeLinks(const std::vector<Link>& links) {
  constexpr const char* kPaths[] = {"one PCIe switch",      "several PCIe switches",
                                    "one host bridge",      "several host bridges",
                                    "within one NUMA node", "across NUMA nodes"};
  if (links.empty()) return "one GPU";
  const Link& weakest = links.front();
  if (weakest.Name() == "?") return "link unknown";
  const bool is_uniform = weakest.Merit() == links.back().Merit();
  return absl::StrFormat("%s %s (%s%s)", is_uniform ? "linked by" : "weakest link", weakest.Name(),
                         weakest.nvlinks > 0 ? "NVLink" : kPaths[weakest.Distance()],
                         weakest.lacks_peer_access ? ", no peer access" : "");
}

v1::Subset Describe(const Candidate& candidate) {
  std::vector<std::string> facts = {DescribeFit(candidate), DescribeLinks(candidate.links),
                                    absl::StrCat(candidate.free_bytes / kMib, " MiB free")};
  GpuList gpus = candidate.gpus;
  std::ranges::sort(gpus, {}, &v1::Gpu::index);
  v1::Subset subset;
  for (const v1::Gpu* gpu : gpus) {
    subset.add_gpus(gpu->index());
    if (gpu->claimed()) facts.push_back(absl::StrCat("another Yoke uses GPU ", gpu->index()));
    if (gpu->drives_display()) facts.push_back(absl::StrCat("a display is on GPU ", gpu->index()));
  }
  subset.set_reason(absl::StrJoin(facts, "; "));
  subset.set_fits(candidate.standing && candidate.offloaded_bytes == 0);
  subset.set_request_seconds(candidate.seconds);
  return subset;
}

}  // namespace

Standing StandingOf(const v1::Topology& topology, const v1::Plan& plan, int most_context) {
  int claimed = ClaimedRanks(topology, plan);
  // A set that is wholly taken is no better for being small.
  if (claimed > 0 && claimed == plan.ranks_size()) claimed = kMaxRanks;
  return {-claimed, std::min(plan.context(), most_context)};
}

absl::StatusOr<v1::Plan> ChooseSubset(const PlanInputs& inputs, const std::vector<GpuList>& sets,
                                      const std::vector<GpuList>& fallbacks) {
  const PlanInputs nominal{inputs.topology, inputs.model, inputs.options};
  std::vector<Candidate> candidates = Compare(nominal, /*uses_cold_node=*/false, sets, fallbacks);
  if (!candidates[0].standing) {
    candidates = Compare(nominal, /*uses_cold_node=*/true, sets, fallbacks);
  }
  const int subset = inputs.options.subset.value_or(1);
  if (subset < 1 || subset > std::ssize(candidates)) {
    return Invalid("--subset is %d, but must be from 1 to %d", subset, candidates.size());
  }
  v1::Plan plan = candidates[subset - 1].placed;
  plan.set_subset(subset);
  for (const Candidate& candidate : candidates) *plan.add_subsets() = Describe(candidate);
  return plan;
}

}  // namespace yoke
