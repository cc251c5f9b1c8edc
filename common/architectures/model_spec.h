// A model's dimensions and weights, checked against its architecture and free of any format's
// names.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/architectures/layer_spec.h"
#include "common/architectures/vision_spec.h"
#include "common/files/model_files.h"
#include "common/status.h"

namespace yoke {

struct RopeSpec {
  std::vector<float> frequencies;  // Radians per position, scaled: one for each pair that turns.
  float magnitude = 1;             // Of the turned values.

  int turned_values() const { return 2 * static_cast<int>(frequencies.size()); }
};

struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;
  int head_width = 0;
  int taps = 0;
  bool gates_by_sigmoid = false;  // Or else by SiLU.
};

struct IndexShape {
  int heads = 0;
  int head_width = 0;
  int chosen = 0;  // Blocks or entries.
};

struct CompressedShape {
  int window = 0;  // Tokens.
  int output_groups = 0;
  RopeSpec rope;  // Of the layers that have entries.
};

struct StreamsShape {
  int count = 1;
  int balancing_rounds = 0;  // Of the matrix that mixes them.
  float epsilon = 0;
};

// For each n from 2 on, `heads_per_ngram` heads hash the last n tokens.
struct NgramTableSpec {
  Window rows;
  std::vector<uint64_t> multipliers;  // By a token's distance.
  std::vector<Interval> heads;        // Their rows.
  int heads_per_ngram = 0;
  int end_token = 0;  // No n-gram reaches past it.

  int width() const { return static_cast<int>(heads.size()) * rows.columns; }
};

struct ModelSpec {
  std::shared_ptr<const ModelFiles> files;    // What the windows point into.
  std::string architecture;                   // As GGUF names it.
  std::vector<std::string> unknown_settings;  // Keys that were ignored, and may change results.

  int trained_context = 0;
  int vocabulary = 0;  // Rows of the embedding; the tokenizer may have fewer tokens.
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  int dense_width = 0;  // In a mixture of experts, that of the shared expert, or 0.
  int experts = 0;      // 0 in a dense model.
  int experts_per_row = 0;
  int expert_width = 0;

  float norm_epsilon = 0;
  RopeSpec rope;
  bool rope_adjacent_pairs = false;  // Or else halves.
  float attention_scale = 1;         // Of the scores.
  float embedding_scale = 1;
  float residual_scale = 1;  // Of each block's output.
  float logit_scale = 1;
  float experts_scale = 1;  // What the weights of a row's experts sum to.

  bool gates_heads = false;
  DeltaShape delta;
  IndexShape index;
  CompressedShape compressed;
  StreamsShape streams;
  NgramTableSpec ngrams;

  Window embedding;
  std::vector<LayerSpec> layers;
  int drafting_blocks = 0;  // After the layers. The first can be the draft head.
  Window final_norm;
  StreamsSpec final_streams;
  Window head;                       // Empty if the embedding serves as the head.
  std::optional<VisionSpec> vision;  // For the caller to fill in, with OpenVision.

  // See draft_head.h. It is a model of one layer, with a `join`, whose embedding and head are empty
  // unless they differ from this model's.
  std::shared_ptr<const ModelSpec> draft_head;
  JoinSpec join;

  int group_size() const { return heads / kv_heads; }
  int residual_width() const { return streams.count * hidden; }
  // What ranks divide a layer's mixer by: query heads, or the key heads of a delta net.
  int HeadsOf(int layer) const {
    return layers[layer].mixer == MixerKind::kDelta ? delta.key_heads : heads;
  }
  // Whether a sequence has more than its pages, and so cannot be taken up at any position.
  bool HasState() const;
};

// Reads no weights beyond RoPE and routing tables. Fails, naming the thing, on an unknown
// architecture, an unknown, missing or misshapen tensor, and a setting or dimension that Yoke does
// not implement.
absl::StatusOr<ModelSpec> DescribeModel(std::shared_ptr<const ModelFiles> files);

// OpenModelFiles, then DescribeModel.
absl::StatusOr<ModelSpec> OpenModel(const std::filesystem::path& path);

}  // namespace yoke
