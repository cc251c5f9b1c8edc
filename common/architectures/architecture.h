// Each architecture as data: what its layers have, and what the two formats call it.
#pragma once

#include <string_view>

#include "common/files/model_files.h"
#include "common/status.h"

namespace yoke {

// Throughout, a name is empty where the format has no such thing.

// Keys of the metadata. In GGUF they follow the architecture's name and a dot.
struct SettingNames {
  std::string_view layers, context, vocabulary, hidden, heads, kv_heads, head_width, dense_width;
  std::string_view experts_per_row, norm_epsilon;
  std::string_view attention_scale, embedding_scale, residual_scale, logit_divisor;
};

// Names after `layer` follow it, the layer's number and a dot.
struct TensorNames {
  std::string_view embedding, final_norm, head, layer;
  std::string_view attention_norm, query, key, value, fused_qkv, output, query_norm, key_norm;
  std::string_view feed_forward_norm, gate, up, down;
};

struct ExpertNames {
  std::string_view count_key, other_count_key, width_key;
  std::string_view router;
  // Tensors that stack all experts. `fused_gate_up` may stand in for the first two.
  std::string_view gate, up, down, fused_gate_up;
  // Or each expert has tensors of its own: this, its number, a dot, and one of the others.
  std::string_view each, each_gate, each_up, each_down;
};

// A dense block whose gate and up matrices are the rows of one tensor.
struct FusedDenseNames {
  std::string_view width_key, gate_up, down;
};

// An architecture in one format.
struct Dialect {
  std::string_view name;                 // general.architecture or model_type.
  const ExpertNames* experts = nullptr;  // Null for a dense model.
  const FusedDenseNames* fused_dense = nullptr;
  bool rope_adjacent_pairs = false;
  bool is_mamba_by_default = false;  // Attention and RoPE must then be asked for.
  int default_head_width = 0;        // 0 for hidden / heads.
  // A flag that must be set, or else the chosen experts' weights do not sum to 1.
  std::string_view normalised_routing_key;
};

class ModelReader;
struct ModelSpec;
struct Prefix;

// For an architecture whose layers are not all plain attention and feed-forward blocks.
struct CustomLayers {
  // Follows the usual settings.
  void (*read_settings)(ModelReader& reader, ModelSpec& model);
  void (*read_layer)(ModelReader& reader, ModelSpec& model, int layer, const Prefix& prefix);
  // What lies between the last layer and the head. Null for the usual norm.
  void (*read_end)(ModelReader& reader, ModelSpec& model);
  // Appends a draft head's layer to `head`, a copy of the model, and reads what follows that layer.
  void (*read_draft_head)(ModelReader& reader, ModelSpec& head, const Prefix& prefix);
};

extern const CustomLayers kQwen35MoeLayers, kQwen4ExpLayers, kDeepSeek4Layers;

// How a router's logits become weights, as GGUF numbers it.
enum class Gating : uint8_t { kSoftmax = 1, kRootSoftplus = 4 };

struct Architecture {
  Dialect gguf, hugging_face;
  const CustomLayers* custom = nullptr;
  Gating gating = Gating::kSoftmax;
  bool head_norms = false;    // Queries and keys get an RMS norm per head.
  bool multipliers = false;   // The four scales of SettingNames apply.
  bool takes_images = false;  // With the encoder of vision_spec.h.
};

// What to call things in one model's files.
struct Naming {
  const Architecture* architecture = nullptr;
  const Dialect* dialect = nullptr;
  const SettingNames* settings = nullptr;
  const TensorNames* tensors = nullptr;
};

// Fails with the name of an unknown architecture, and those of the known ones.
absl::StatusOr<Naming> FindNaming(const ModelFiles& files);

}  // namespace yoke
