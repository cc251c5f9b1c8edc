// The vision encoder of the Qwen3.5 families, which comes in a GGUF file of its own.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <vector>

#include "common/base/image_limits.h"
#include "common/files/model_files.h"
#include "common/program/tensor_view.h"

namespace yoke {

struct ModelSpec;

// A matrix or a norm's scales, and the biases that follow, which may be empty.
struct Affine {
  TensorView weights, biases;
};

struct VisionParts {
  struct Layer {
    Affine attention_norm, qkv, output, feed_forward_norm, up, down;
  };

  Affine first_frame, second_frame;  // An image counts as two equal frames of a video.
  TensorView places;                 // A square table of position embeddings.
  std::vector<Layer> layers;
  Affine final_norm, merge_up, merge_down;
};

struct VisionShape {
  int patch_side = 0;   // In pixels.
  int places_side = 0;  // Of that table.
  int hidden = 0;
  int heads = 0;
  int inner_width = 0;
  int output_width = 0;  // The model's hidden width.
  float epsilon = 0;
  std::array<float, kImageChannels> means = {}, deviations = {};

  int token_side() const { return kTokenSidePatches * patch_side; }
  int token_bytes() const { return token_side() * token_side() * kImageChannels; }  // Of pixels.
};

struct VisionSpec {
  std::shared_ptr<const ModelFiles> files;    // What the tensor views point into.
  std::vector<std::string> unknown_settings;  // As in ModelSpec.
  VisionShape shape;
  VisionParts parts;

  // From the model's own file. An image's rows in a prompt have the token `placeholder`.
  int opening = 0, placeholder = 0, closing = 0;
};

bool CanTakeImages(const ModelSpec& model);

// Reads only the header. Fails, naming the file and the cause, unless that holds an encoder which
// suits `model`.
absl::StatusOr<VisionSpec> OpenVision(const std::filesystem::path& path, const ModelSpec& model);

}  // namespace yoke
