#include "tests/coordinator/plan/examples.h"

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/base/arithmetic.h"
#include "coordinator/plan/planner.h"

namespace yoke::testing {

// It has no weights. Planning reads only their addresses, by which it tells tensors apart.
ModelSpec ModelOf(const Shape& shape) {
  static std::array<std::byte, 1 << 14> addresses;
  static size_t used = 0;
  const auto files = std::make_shared<ModelFiles>();
  const auto add = [&](const std::string& name, const std::vector<int64_t>& sizes) {
    const WeightType type = sizes.size() == 1 ? WeightType::kF32 : shape.type;
    const auto bytes = static_cast<size_t>(TensorBytes(name, type, sizes).value());
    files->tensors[name + ".weight"] = {
        type, sizes, {&addresses[used++ % addresses.size()], bytes}};
  };
  const int hidden = shape.hidden;
  add("token_embd", {shape.vocabulary, hidden});
  add("output_norm", {hidden});
  add("output", {shape.vocabulary, hidden});
  for (int i = 0; i < shape.layers; ++i) {
    const std::string layer = absl::StrCat("blk.", i, ".");
    const int queries = shape.heads * shape.head_width;
    const int keys = shape.kv_heads * shape.head_width;
    for (const char* name : {"attn_norm", "ffn_norm"}) add(layer + name, {hidden});
    add(layer + "attn_qkv", {queries + 2 * keys, hidden});
    add(layer + "attn_output", {hidden, queries});
    const int both = 2 * shape.width;
    if (shape.experts == 0) {
      add(layer + "ffn_gate_up", {both, hidden});
      add(layer + "ffn_down", {hidden, shape.width});
    } else {
      add(layer + "ffn_gate_inp", {shape.experts, hidden});
      add(layer + "ffn_gate_up_exps", {shape.experts, both, hidden});
      add(layer + "ffn_down_exps", {shape.experts, hidden, shape.width});
    }
  }
  const std::string family = shape.experts == 0 ? "granite" : "granitemoe";
  files->metadata.Add("general.architecture", family);
  files->metadata.Add(family + ".attention.layer_norm_rms_epsilon", 1e-6);
  for (const auto& [key, value] : {std::pair{".block_count", shape.layers},
                                   {".context_length", shape.trained_context},
                                   {".embedding_length", hidden},
                                   {".attention.head_count", shape.heads},
                                   {".attention.head_count_kv", shape.kv_heads},
                                   {".attention.key_length", shape.head_width},
                                   {".feed_forward_length", shape.width},
                                   {".expert_count", shape.experts},
                                   {".expert_used_count", std::min(shape.experts, 8)}}) {
    files->metadata.Add(family + key, int64_t{value});
  }
  return DescribeModel(files).value();
}

ModelSpec WithDraftHead(ModelSpec model, const Shape& shape) {
  const ModelSpec other = ModelOf(shape);
  model.draft_head = std::make_shared<const DraftHead>(
      DraftHead{.files = model.files,
                .embedding = model.embedding,
                .head = model.head,
                .embedding_norm = other.output.norm,
                .hidden_norm = other.output.norm,
                .projection = {.rows = model.hidden, .columns = 2 * model.hidden},
                .layer = other.layers[0],
                .output = other.output});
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

std::vector<std::string> Affinities(const v1::Topology& topology, const PlanOptions& options) {
  const absl::StatusOr<v1::Plan> plan = MakePlan(topology, Large(), options);
  if (!plan.ok()) return {plan.status().ToString()};
  std::vector<std::string> affinities;
  for (const v1::RankPlan& rank : plan->ranks()) {
    affinities.push_back(absl::StrCat(rank.gpu(), "/", rank.numa_node(), "/", rank.cpus()));
  }
  return affinities;
}

}  // namespace yoke::testing
