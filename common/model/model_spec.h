// A model as its blocks, checked against its files and free of any format's names.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "common/files/model_files.h"
#include "common/model/blocks/vision_encoder.h"
#include "common/model/layer.h"
#include "common/model/rope.h"

namespace yoke {

struct Family;

inline constexpr int kMaxModelContext = 1 << 25;  // Small enough that sizes cannot overflow.

// A head for multi-token prediction (MTP). See draft_head.h.
struct DraftHead {
  std::shared_ptr<const ModelFiles> files;
  TensorView embedding, head;  // The model's, unless it has its own.
  TensorView embedding_norm;
  TensorView hidden_norm;  // For each stream, or one for all.
  TensorView projection;   // Of both, joined.
  Layer layer;
  Residual output;
};

struct ModelSpec {
  std::shared_ptr<const ModelFiles> files;  // What the tensor views point into.
  const Family* family = nullptr;
  std::string architecture;                   // As GGUF names it.
  std::vector<std::string> unknown_settings;  // Keys that were ignored, and may change results.

  int trained_context = 0;
  int vocabulary = 0;  // Rows of the embedding; the tokenizer may have fewer tokens.
  int hidden = 0;
  int streams = 1;  // Of the residual: more than one with hyper-connections.
  // What blocks leave for later ones in each row, beside the residual: where each part starts.
  std::map<std::string_view, int> carried;
  int carried_width = 0;
  // In each layer that has experts, or 0 in a dense model.
  int experts = 0;
  int experts_per_row = 0;
  // Whether a sequence has recurrent state beside its pages, and so cannot resume at any position.
  bool has_state = false;

  float norm_epsilon = 0;
  float embedding_scale = 1;
  float residual_scale = 1;  // Of each block's output.
  float logit_scale = 1;
  float logit_cap = 0;  // Of soft-capping, or 0 for none.
  Rope rope;            // As the settings have it. A block may take another.

  TensorView embedding;
  std::vector<Layer> layers;
  int drafting_blocks = 0;  // After the layers. The first can be the draft head.
  Residual output;
  TensorView head;  // The embedding, if they are tied.

  // For the caller to fill in, with OpenVision and with the functions of draft_head.h.
  std::optional<VisionSpec> vision;
  std::shared_ptr<const DraftHead> draft_head;

  int residual_width() const { return streams * hidden; }
  // A family declares those parts with its settings. One that it has not declared is empty.
  void Carry(std::string_view name, int width);
  op::Rows Carried(std::string_view name) const;
};

// Reads no weights beyond RoPE and routing tables. Fails, naming the thing, on an unknown
// architecture, an unknown, missing or misshapen tensor, and a setting or dimension that Yoke does
// not implement.
absl::StatusOr<ModelSpec> DescribeModel(std::shared_ptr<const ModelFiles> files);

// OpenModelFiles, then DescribeModel.
absl::StatusOr<ModelSpec> OpenModel(const std::filesystem::path& path);

// Fails if a config.json alone shows that Yoke cannot run the model. It needs no weights.
absl::Status CheckConfig(const std::filesystem::path& path);

}  // namespace yoke
