#include "coordinator/plan/subsets.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/arithmetic.h"
#include "coordinator/plan/sizing.h"
#include "coordinator/topology/gpu_names.h"

namespace yoke {
namespace {

// A set that holds this context fits as well as any other, and then its links decide.
constexpr int kAmpleContext = 8192;
constexpr int kMostSubsetsListed = 32;

// Ordered from worst to best.
struct Link {
  int nvlinks = 0;
  int closeness = 0;  // 0 for an unknown path, 1 for SYS, up to 5 for PIX.

  auto operator<=>(const Link&) const = default;
};

struct Candidate {
  GpuList gpus;
  std::optional<Link> weakest_link;  // None on a single GPU.
  int64_t free_bytes = 0;
  absl::StatusOr<v1::Plan> plan = absl::UnknownError("not tried");

  int Fit() const { return plan.ok() ? std::min(plan->context(), kAmpleContext) : 0; }
  auto Merit() const { return std::tuple(gpus.size(), weakest_link, free_bytes); }
};

Link LinkBetween(const v1::Topology& topology, int first, int second) {
  for (const v1::GpuLink& link : topology.links()) {
    if (link.first() != first || link.second() != second) continue;
    const bool known = link.path() != v1::PCIE_PATH_UNKNOWN;
    return {link.nvlinks(), known ? v1::PCIE_PATH_SYS + 1 - link.path() : 0};
  }
  return {};
}

Candidate MakeCandidate(const v1::Topology& topology, const GpuList& gpus) {
  Candidate candidate{.gpus = gpus};
  for (const v1::Gpu* first : std::set(gpus.begin(), gpus.end())) {
    candidate.free_bytes += first->free_bytes();
    for (const v1::Gpu* second : gpus) {
      if (first->index() >= second->index()) continue;
      const Link link = LinkBetween(topology, first->index(), second->index());
      candidate.weakest_link = std::min(candidate.weakest_link.value_or(link), link);
    }
  }
  return candidate;
}

std::string DescribeLink(const std::optional<Link>& link) {
  constexpr const char* kPaths[] = {
      "an unknown path",       "SYS (across NUMA nodes)",    "NODE (several host bridges)",
      "PHB (one host bridge)", "PXB (several PCIe bridges)", "PIX (one PCIe bridge)"};
  if (!link) return "one GPU";
  if (link->nvlinks > 0) return absl::StrFormat("linked by NV%d (NVLink)", link->nvlinks);
  return absl::StrCat("linked by ", kPaths[link->closeness]);
}

v1::Subset Describe(const Candidate& candidate) {
  v1::Subset subset;
  for (const v1::Gpu* gpu : candidate.gpus) subset.add_gpus(gpu->index());
  subset.set_reason(absl::StrFormat(
      "%s; %s; %d MiB of VRAM free",
      candidate.plan.ok() ? absl::StrCat("fits with a context of ", candidate.plan->context())
                          : "does not fit",
      DescribeLink(candidate.weakest_link), candidate.free_bytes / kMib));
  return subset;
}

absl::Status NoSuchGpu(const v1::Topology& topology, const std::string& name, bool is_ambiguous) {
  std::vector<std::string> facts;
  for (const v1::Gpu& gpu : topology.gpus()) {
    facts.push_back(absl::StrFormat("%d is %s (%s)", gpu.index(), gpu.name(), gpu.uuid()));
  }
  if (facts.empty()) facts.emplace_back("there is none");
  facts.insert(facts.end(), topology.gpu_problems().begin(), topology.gpu_problems().end());
  return absl::InvalidArgumentError(absl::StrFormat(
      "--devices takes \"cpu\", or GPUs by index or UUID, but \"%s\" names %s usable GPU: %s", name,
      is_ambiguous ? "more than one" : "no", absl::StrJoin(facts, "; ")));
}

}  // namespace

absl::StatusOr<GpuList> FindGpus(const v1::Topology& topology, const std::string& list) {
  GpuList gpus;
  for (const std::string& name : SplitGpuNames(list)) {
    const auto named = [&](const v1::Gpu& gpu) { return NamesGpu(name, gpu); };
    const auto matches = std::ranges::count_if(topology.gpus(), named);
    if (matches != 1) return NoSuchGpu(topology, name, matches > 1);
    gpus.push_back(&*std::ranges::find_if(topology.gpus(), named));
  }
  return gpus;
}

std::vector<GpuList> GpuSets(const v1::Topology& topology, int size) {
  std::vector<GpuList> sets;
  if (size > topology.gpus_size()) return sets;
  std::vector<char> chosen(topology.gpus_size());
  std::fill_n(chosen.begin(), size, 1);
  do {
    GpuList& gpus = sets.emplace_back();
    for (int i = 0; i < topology.gpus_size(); ++i) {
      if (chosen[i] != 0) gpus.push_back(&topology.gpus(i));
    }
  } while (std::ranges::prev_permutation(chosen).found);
  return sets;
}

absl::StatusOr<v1::Plan> PlanBestSubset(const v1::Topology& topology, const ModelSpec& model,
                                        const PlanOptions& options,
                                        const std::vector<GpuList>& candidates) {
  std::vector<Candidate> ranking;
  ranking.reserve(candidates.size());
  for (const GpuList& gpus : candidates) ranking.push_back(MakeCandidate(topology, gpus));
  std::ranges::stable_sort(ranking, std::greater(), &Candidate::Merit);

  // Once the list is full of sets that fit amply, no later one could enter it.
  const int ample = std::min(options.context.value_or(model.trained_context), kAmpleContext);
  size_t tried = 0;
  for (int found = 0; tried < ranking.size() && found < kMostSubsetsListed; ++tried) {
    Candidate& candidate = ranking[tried];
    candidate.plan = SizePlan(topology, model, options, PlaceGpuRanks(topology, candidate.gpus));
    if (candidate.Fit() == ample) ++found;
  }
  ranking.resize(tried);
  std::ranges::stable_sort(ranking, std::greater(), &Candidate::Fit);
  if (!ranking[0].plan.ok()) {
    return std::ranges::max_element(ranking, {}, &Candidate::free_bytes)->plan.status();
  }

  v1::Plan plan = *ranking[0].plan;
  ranking.resize(std::min<size_t>(tried, kMostSubsetsListed));
  for (const Candidate& candidate : ranking) *plan.add_subsets() = Describe(candidate);
  return plan;
}

}  // namespace yoke
