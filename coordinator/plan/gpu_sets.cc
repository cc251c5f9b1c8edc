#include "coordinator/plan/gpu_sets.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "coordinator/plan/pools.h"
#include "coordinator/plan/speeds.h"
#include "coordinator/topology/cuda_architectures.h"
#include "coordinator/topology/gpu_names.h"

namespace yoke {
namespace {

bool IsTooFull(const v1::Gpu* gpu) { return gpu->free_bytes() <= LeastUsefulVramBytes(); }

absl::Status NoSuchGpu(const v1::Topology& topology, const std::string& name, bool is_ambiguous) {
  std::vector<std::string> facts;
  for (const v1::Gpu& gpu : topology.gpus()) {
    facts.push_back(gpu.uuid().empty()
                        ? absl::StrFormat("GPU %d is there", gpu.index())
                        : absl::StrFormat("%d is %s (%s)", gpu.index(), gpu.name(), gpu.uuid()));
  }
  if (facts.empty()) facts.emplace_back("there is none");
  facts.insert(facts.end(), topology.gpu_problems().begin(), topology.gpu_problems().end());
  for (const v1::Gpu& gpu : topology.hidden_gpus()) {
    facts.push_back(absl::StrFormat("CUDA_VISIBLE_DEVICES hides GPU %d", gpu.index()));
  }
  return Invalid(
      "--devices takes \"cpu\", or GPUs by index or UUID, but \"%s\" names %s usable GPU: %s", name,
      is_ambiguous ? "more than one" : "no", absl::StrJoin(facts, "; "));
}

// Stops at one more than `most`.
std::vector<GpuList> AllSets(const GpuList& gpus, int size, size_t most) {
  std::vector<GpuList> sets;
  std::vector<char> chosen(gpus.size());
  std::fill_n(chosen.begin(), size, 1);
  do {
    GpuList& set = sets.emplace_back();
    for (size_t i = 0; i < gpus.size(); ++i) {
      if (chosen[i] != 0) set.push_back(gpus[i]);
    }
  } while (sets.size() <= most && std::ranges::prev_permutation(chosen).found);
  return sets;
}

// The `size` of `gpus` that are highest by `merit`, in their own order.
template <typename Merit>
GpuList Highest(GpuList gpus, int size, Merit merit) {
  GpuList sorted = gpus;
  std::ranges::stable_sort(sorted, std::greater(), merit);
  sorted.resize(size);
  std::erase_if(gpus, [&](const v1::Gpu* gpu) { return std::ranges::count(sorted, gpu) == 0; });
  return gpus;
}

}  // namespace

GpuChoice ChooseGpus(const v1::Topology& topology) {
  GpuChoice choice{.left_out = {topology.gpu_problems().begin(), topology.gpu_problems().end()}};
  for (const v1::Gpu& gpu : topology.gpus()) {
    // Discovery has done this for the build's own cards, but a file may have any.
    const absl::Status age =
        gpu.compute_capability() > 0 ? CheckCompiledFor("all", gpu) : absl::OkStatus();
    if (age.ok()) {
      choice.usable.push_back(&gpu);
    } else {
      choice.left_out.push_back(absl::StrFormat("GPU %d %s", gpu.index(), age.message()));
    }
  }
  if (!std::ranges::all_of(choice.usable, IsTooFull)) {
    for (const v1::Gpu* gpu : choice.usable) {
      if (!IsTooFull(gpu)) continue;
      choice.left_out.push_back(absl::StrFormat(
          "GPU %d is too full: it has %d MiB of VRAM free, and a rank needs more than %d",
          gpu->index(), gpu->free_bytes() / kMib, LeastUsefulVramBytes() / kMib));
    }
    std::erase_if(choice.usable, IsTooFull);
  }
  std::ranges::sort(choice.usable, ComesBefore);
  std::ranges::stable_sort(choice.usable, std::greater(),
                           [](const v1::Gpu* gpu) { return PeakVramBytesPerSecond(*gpu); });
  return choice;
}

absl::StatusOr<GpuList> FindGpus(const v1::Topology& topology, const std::string& list) {
  GpuList gpus;
  for (const std::string& name : SplitGpuNames(list)) {
    const auto named = [&](const v1::Gpu& gpu) { return NamesGpu(name, gpu); };
    const auto matches = std::ranges::count_if(topology.gpus(), named);
    if (matches != 1) return NoSuchGpu(topology, name, matches > 1);
    gpus.push_back(&*std::ranges::find_if(topology.gpus(), named));
  }
  if (gpus.size() > kMaxRanks) {
    return Invalid("the --devices list has %d entries, but may have at most %d", gpus.size(),
                   kMaxRanks);
  }
  return gpus;
}

std::vector<GpuList> GpuSets(const v1::Topology& topology, const GpuList& gpus, int size,
                             size_t most) {
  std::vector<GpuList> sets = AllSets(gpus, size, most);
  if (sets.size() <= most) return sets;
  sets.clear();
  const auto add = [&](GpuList set) {
    if (std::ranges::count(sets, set) == 0) sets.push_back(std::move(set));
  };
  for (const v1::Gpu* centre : gpus) {
    add(Highest(gpus, size, [&](const v1::Gpu* gpu) {
      return std::tuple(gpu == centre, !gpu->claimed(),
                        LinkBetween(topology, *centre, *gpu).Merit(), gpu->free_bytes());
    }));
  }
  add(RoomiestSet(gpus, size));
  return sets;
}

GpuList RoomiestSet(const GpuList& gpus, int size) {
  return Highest(gpus, size, &v1::Gpu::free_bytes);
}

}  // namespace yoke
