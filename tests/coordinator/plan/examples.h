// Machines and models to plan for. The models have shapes but no weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/model/model_spec.h"
#include "coordinator/plan/options.h"
#include "proto/topology.pb.h"

namespace yoke::testing {

// The defaults are those of Qwen3-30B-A3B, which takes 16.4 GiB.
struct Shape {
  int layers = 48;
  int hidden = 2048;
  int heads = 32;
  int kv_heads = 4;
  int head_width = 128;
  int experts = 128;  // 0 for a dense model.
  int width = 768;    // Of an expert or of the dense block.
  int vocabulary = 151936;
  int trained_context = 40960;
  WeightType type = WeightType::kQ4_K;
};

ModelSpec ModelOf(const Shape& shape);

// Adds a head with the first layer of `shape`.
ModelSpec WithDraftHead(ModelSpec model, const Shape& shape);

// The default shape.
const ModelSpec& Large();

// Nodes 0, 2, 4 and so on, with these numbers of cores, and no GPU.
v1::Topology Machine(const std::vector<int>& cores, int64_t mib_per_node = 65536);

// Adds the next index, with a SYS path to the others.
void AddGpu(v1::Topology& topology, int64_t free_mib, int node = 0);

void SetLink(v1::Topology& topology, int first, int second, v1::PciePath path, int nvlinks = 0);

// One node of 16 cores.
v1::Topology WithGpus(const std::vector<int64_t>& free_mib);

// Each rank of Large() as "GPU/node/cores", or else the failure.
std::vector<std::string> Affinities(const v1::Topology& topology, const PlanOptions& options = {});

}  // namespace yoke::testing
