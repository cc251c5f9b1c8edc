// The sets of GPUs that a model might run on.
#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/topology/links.h"

namespace yoke {

struct GpuChoice {
  // In the order that ranks get them: the fastest first, since rank 0 has work of its own.
  GpuList usable;
  std::vector<std::string> left_out;  // Why each other card is not.
};

// If every card is too full, all are kept, so that the refusal can give the bytes needed.
GpuChoice ChooseGpus(const v1::Topology& topology);

// The GPUs of a --devices list, in its order.
absl::StatusOr<GpuList> FindGpus(const v1::Topology& topology, const std::string& list);

// Enough for all sets of eight GPUs, and for the pairs of sixteen.
inline constexpr size_t kMostGpuSets = 128;

// The sets of `size` of `gpus`, each in that list's order. If there are more than `most`, only the
// best linked around each GPU and the roomiest.
std::vector<GpuList> GpuSets(const v1::Topology& topology, const GpuList& gpus, int size,
                             size_t most = kMostGpuSets);

// The `size` of `gpus` with the most free VRAM, in that list's order.
GpuList RoomiestSet(const GpuList& gpus, int size);

}  // namespace yoke
