// The vision encoder of qwen35moe and qwen4exp, which comes in a GGUF file of its own.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <vector>

#include "common/architectures/window.h"
#include "common/files/model_files.h"
#include "common/image_limits.h"

namespace yoke {

struct ModelSpec;

// The encoder's weights: in the file, placed in a rank's memory, or loaded.
template <typename Part>
struct VisionParts {
  struct Layer {
    Part attention_norm, qkv, output, feed_forward_norm, up, down;
  };

  Part first_frame, second_frame;  // An image counts as two equal frames of a video.
  Part places;                     // A square table of biases.
  std::vector<Layer> layers;
  Part final_norm, merge_up, merge_down;

  // Calls `convert` on the parts in this order.
  template <typename Convert>
  auto Map(const Convert& convert) const {
    VisionParts<decltype(convert(places))> out = {convert(first_frame), convert(second_frame),
                                                  convert(places)};
    out.layers.reserve(layers.size());
    for (const Layer& layer : layers) {
      out.layers.push_back({convert(layer.attention_norm), convert(layer.qkv),
                            convert(layer.output), convert(layer.feed_forward_norm),
                            convert(layer.up), convert(layer.down)});
    }
    out.final_norm = convert(final_norm);
    out.merge_up = convert(merge_up);
    out.merge_down = convert(merge_down);
    return out;
  }
};

// A matrix or a norm's scales, and the biases that follow. Any of them may be empty.
struct AffineSpec {
  Window matrix, scales, biases;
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
  std::shared_ptr<const ModelFiles> files;    // What the windows point into.
  std::vector<std::string> unknown_settings;  // As in ModelSpec.
  VisionShape shape;
  VisionParts<AffineSpec> parts;

  // From the model's own file. An image's rows in a prompt have the token `placeholder`.
  int opening = 0, placeholder = 0, closing = 0;
  int row_pairs = 0, column_pairs = 0;  // See rowwise::Rope.
};

bool CanTakeImages(const ModelSpec& model);

// Reads only the header. Fails, naming the file and the cause, unless that holds an encoder which
// suits `model`.
absl::StatusOr<VisionSpec> OpenVision(const std::filesystem::path& path, const ModelSpec& model);

}  // namespace yoke
