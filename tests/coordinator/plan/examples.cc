#include "tests/coordinator/plan/examples.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/arithmetic.h"
#include "coordinator/plan/planner.h"

namespace yoke::testing {

ModelSpec ModelOf(const Shape& shape) {
  const auto matrix = [&](int rows, int columns) {
    return Window{nullptr, WeightBytes(shape.type, columns), shape.type, rows, columns};
  };
  const Window norm{nullptr, 0, WeightType::kF32, 1, shape.hidden};
  const Window key = matrix(shape.kv_heads * shape.head_width, shape.hidden);
  const int query_width = shape.heads * shape.head_width;
  const Window up = matrix(shape.width, shape.hidden);
  const GatedSpec gated{up, up, matrix(shape.hidden, shape.width)};

  ModelSpec model{.trained_context = shape.trained_context,
                  .vocabulary = shape.vocabulary,
                  .hidden = shape.hidden,
                  .heads = shape.heads,
                  .kv_heads = shape.kv_heads,
                  .head_width = shape.head_width,
                  .rope = {std::vector<float>(shape.head_width / 2)},
                  .embedding = matrix(shape.vocabulary, shape.hidden),
                  .final_norm = norm,
                  .head = matrix(shape.vocabulary, shape.hidden)};
  LayerSpec layer{.attention = {norm, matrix(query_width, shape.hidden), key, key,
                                matrix(shape.hidden, query_width)},
                  .feed_forward_norm = norm};
  if (shape.experts == 0) {
    model.dense_width = shape.width;
    layer.dense = gated;
  } else {
    model.experts = shape.experts;
    model.experts_per_row = std::min(shape.experts, 8);
    model.expert_width = shape.width;
    layer.router = matrix(shape.experts, shape.hidden);
    layer.experts.assign(shape.experts, gated);
  }
  model.layers.assign(shape.layers, layer);
  return model;
}

const ModelSpec& Large() {
  static const ModelSpec model = ModelOf({});
  return model;
}

v1::Topology Machine(const std::vector<int>& cores, int64_t mib_per_node) {
  v1::Topology topology;
  for (int cpu = 0, id = 0; const int count : cores) {
    v1::NumaNode& node = *topology.add_nodes();
    node.set_id(2 * id++);
    node.set_free_bytes(mib_per_node * kMib);
    for (int i = 0; i < count; ++i) node.add_cpus(cpu++);
  }
  topology.set_free_ram_bytes(std::ssize(cores) * mib_per_node * kMib);
  return topology;
}

void AddGpu(v1::Topology& topology, int64_t free_mib, int node) {
  const int index = topology.gpus_size();
  v1::Gpu& gpu = *topology.add_gpus();
  gpu.set_index(index);
  gpu.set_uuid("GPU-" + std::to_string(index) + "abc");
  gpu.set_name("Card");
  gpu.set_free_bytes(free_mib * kMib);
  gpu.set_numa_node(node);
  for (int other = 0; other < index; ++other) {
    v1::GpuLink& link = *topology.add_links();
    link.set_first(other);
    link.set_second(index);
    link.set_path(v1::PCIE_PATH_SYS);
  }
}

void SetLink(v1::Topology& topology, int first, int second, v1::PciePath path, int nvlinks) {
  for (v1::GpuLink& link : *topology.mutable_links()) {
    if (link.first() != first || link.second() != second) continue;
    link.set_path(path);
    link.set_nvlinks(nvlinks);
  }
}

v1::Topology WithGpus(const std::vector<int64_t>& free_mib) {
  v1::Topology topology = Machine({16});
  for (const int64_t mib : free_mib) AddGpu(topology, mib);
  return topology;
}

std::vector<std::string> Seats(const v1::Topology& topology, const PlanOptions& options) {
  const absl::StatusOr<v1::Plan> plan = MakePlan(topology, Large(), options);
  if (!plan.ok()) return {plan.status().ToString()};
  std::vector<std::string> seats;
  for (const v1::RankPlan& rank : plan->ranks()) {
    seats.push_back(absl::StrCat(rank.gpu(), "/", rank.numa_node(), "/", rank.cpus()));
  }
  return seats;
}

}  // namespace yoke::testing
