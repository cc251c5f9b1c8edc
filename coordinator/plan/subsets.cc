#include "coordinator/plan/subsets.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "coordinator/plan/cold_nodes.h"
#include "coordinator/plan/fitting.h"
#include "coordinator/plan/placement.h"

namespace yoke {
namespace {

enum class Fit : uint8_t { kNone, kSpills, kFits };

struct Candidate {
  GpuList gpus;
  std::vector<Link> links;  // Weakest first.
  int64_t free_bytes = 0;
  int displays = 0;
  int local_ranks = 0;  // Whose cores and memory are on their card's node.
  int cores = 0;
  bool is_on_cold_node = false;
  Fit fit = Fit::kNone;
  Standing standing;
  int context = 0;
  int64_t spilled_bytes = 0;
  double seconds = 0;

  auto Class() const { return std::tuple(fit, standing); }

  auto Merit() const {
    std::vector<decltype(links[0].Merit())> merits(links.size());
    std::ranges::transform(links, merits.begin(), &Link::Merit);
    // Of sets that cannot work, the nearest miss makes the most useful refusal.
    const int64_t nearness = fit == Fit::kNone ? free_bytes : 0;
    return std::tuple(Class(), nearness, -seconds, merits, local_ranks, -displays, free_bytes,
                      cores);
  }
};

Candidate Evaluate(const PlanInputs& inputs, bool uses_cold_node, const GpuList& gpus) {
  Candidate candidate{.gpus = gpus, .links = LinksAmong(inputs.topology, gpus)};
  std::ranges::sort(candidate.links, {},
                    [](const Link& link) { return std::pair(link.Merit(), link.Name()); });
  for (const v1::Gpu* gpu : std::set(gpus.begin(), gpus.end())) {
    candidate.free_bytes += gpu->free_bytes();
    candidate.displays += gpu->drives_display() ? 1 : 0;
  }
  const v1::Plan placed = PlaceGpuRanks(inputs.topology, gpus);
  candidate.is_on_cold_node = AllRunOnColdNode(inputs.options, placed);
  if (candidate.is_on_cold_node) return candidate;
  const absl::StatusOr<v1::Plan> plan =
      FitModel(uses_cold_node ? inputs : inputs.WithoutColdNode(), placed);
  if (!plan.ok()) return candidate;
  for (const v1::RankPlan& rank : plan->ranks()) {
    const int node = FindGpu(inputs.topology, rank.gpu())->numa_node();
    candidate.local_ranks += node >= 0 && node == rank.numa_node() ? 1 : 0;
    candidate.cores += CoresOf(rank);
    const v1::MemoryBudget& memory = rank.memory();
    candidate.spilled_bytes += memory.spilled_ram_bytes() + memory.spilled_file_bytes();
  }
  candidate.fit = candidate.spilled_bytes > 0 ? Fit::kSpills : Fit::kFits;
  candidate.standing = StandingOf(inputs, *plan);
  candidate.context = plan->context();
  candidate.seconds = plan->prediction().request_seconds();
  return candidate;
}

// Best first.
std::vector<Candidate> Compare(const PlanInputs& inputs, bool uses_cold_node,
                               const std::vector<GpuList>& sets,
                               const std::vector<GpuList>& fallbacks) {
  const auto evaluate = [&](const GpuList& gpus) { return Evaluate(inputs, uses_cold_node, gpus); };
  std::vector<Candidate> candidates(sets.size());
  std::ranges::transform(sets, candidates.begin(), evaluate);
  const auto best_class = std::ranges::max_element(candidates, {}, &Candidate::Class)->Class();
  for (const GpuList& gpus : fallbacks) {
    Candidate candidate = evaluate(gpus);
    if (candidate.Class() > best_class) candidates.push_back(std::move(candidate));
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::Merit);
  return candidates;
}

std::string DescribeFit(const Candidate& candidate, int ample_context) {
  if (candidate.is_on_cold_node) return "lies wholly on the cold node";
  if (candidate.fit == Fit::kNone) return "does not fit";
  if (candidate.fit == Fit::kFits) {
    return candidate.context >= ample_context
               ? "fits"
               : absl::StrCat("fits with a context of only ", candidate.context);
  }
  std::set<int> nodes;
  for (const v1::Gpu* gpu : candidate.gpus) nodes.insert(gpu->numa_node());
  return absl::StrFormat("%d MiB of experts spill onto %d NUMA node%s",
                         DivideUp(candidate.spilled_bytes, kMib), nodes.size(),
                         nodes.size() == 1 ? "" : "s");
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

v1::Subset Describe(const Candidate& candidate, int ample_context) {
  std::vector<std::string> facts = {DescribeFit(candidate, ample_context),
                                    DescribeLinks(candidate.links),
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
  subset.set_fits(candidate.fit == Fit::kFits);
  subset.set_request_seconds(candidate.seconds);
  return subset;
}

}  // namespace

Standing StandingOf(const PlanInputs& inputs, const v1::Plan& plan) {
  int claimed = ClaimedRanks(inputs.topology, plan);
  // A set that is wholly taken is no better for being small.
  if (claimed > 0 && claimed == plan.ranks_size()) claimed = kMaxRanks;
  return {-claimed, std::min(plan.context(), inputs.AmpleContext())};
}

std::vector<RankedSet> RankSubsets(const PlanInputs& inputs, const std::vector<GpuList>& sets,
                                   const std::vector<GpuList>& fallbacks) {
  const PlanInputs nominal{inputs.topology, inputs.model, inputs.options};
  std::vector<Candidate> candidates = Compare(nominal, /*uses_cold_node=*/false, sets, fallbacks);
  if (candidates[0].fit == Fit::kNone) {
    candidates = Compare(nominal, /*uses_cold_node=*/true, sets, fallbacks);
  }
  std::vector<RankedSet> ranking(candidates.size());
  std::ranges::transform(candidates, ranking.begin(), [&](const Candidate& candidate) {
    return RankedSet{candidate.gpus, Describe(candidate, inputs.AmpleContext())};
  });
  return ranking;
}

}  // namespace yoke
