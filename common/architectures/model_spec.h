// A model's dimensions and weights, checked against its architecture and free of any format's
// names.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "common/architectures/window.h"
#include "common/files/model_files.h"
#include "common/status.h"

namespace yoke {

struct AttentionSpec {
  Window norm;
  Window query, key, value, output;
  Window query_norm, key_norm;  // Empty if heads are not normed.
};

// The matrices of a SwiGLU block.
struct GatedSpec {
  Window gate, up, down;

  // The block with only these columns of its inner width.
  GatedSpec Cut(Interval columns) const {
    return {gate.CutRows(columns), up.CutRows(columns), down.CutColumns(columns)};
  }
};

// A layer has either `dense`, or `router` and `experts`.
struct LayerSpec {
  AttentionSpec attention;
  Window feed_forward_norm;
  GatedSpec dense;
  Window router;
  std::vector<GatedSpec> experts;  // All of the same types.
};

struct ModelSpec {
  std::shared_ptr<const ModelFiles> files;  // What the windows point into.
  std::string architecture;                 // As GGUF names it.

  int trained_context = 0;
  int vocabulary = 0;  // Rows of the embedding; the tokenizer may have fewer tokens.
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  int dense_width = 0;  // 0 in a mixture of experts.
  int experts = 0;      // 0 in a dense model.
  int experts_per_row = 0;
  int expert_width = 0;

  float norm_epsilon = 0;
  std::vector<float> rope_frequencies;  // [head_width / 2] radians per position, scaled.
  bool rope_adjacent_pairs = false;     // Or else halves.
  float attention_scale = 1;            // Of the scores.
  float embedding_scale = 1;
  float residual_scale = 1;  // Of each block's output.
  float logit_scale = 1;

  Window embedding;
  std::vector<LayerSpec> layers;
  Window final_norm;
  Window head;  // Empty if the embedding serves as the head.
};

// Reads no weights beyond a RoPE table. Fails, naming the thing, on an unknown architecture, an
// unknown, missing or misshapen tensor, and a setting or dimension that Yoke does not implement.
absl::StatusOr<ModelSpec> DescribeModel(std::shared_ptr<const ModelFiles> files);

// OpenModelFiles, then DescribeModel.
absl::StatusOr<ModelSpec> OpenModel(const std::filesystem::path& path);

}  // namespace yoke
