// The vision encoder of the Qwen3.5 families, which comes in a GGUF file of its own.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <vector>

#include "common/base/image_limits.h"
#include "common/files/model_files.h"
#include "common/program/builder.h"

namespace yoke {

struct ModelSpec;

struct VisionShape {
  int layers = 0;
  int patch_side = 0;   // In pixels.
  int places_side = 0;  // Of a square table of position embeddings.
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
  std::shared_ptr<const ModelFiles> files;
  std::vector<std::string> unknown_settings;  // As in ModelSpec.
  VisionShape shape;

  // From the model's own file. An image's rows in a prompt have the token `placeholder`.
  int opening = 0, placeholder = 0, closing = 0;
};

// Reads only the header. Fails, naming the file and the cause, unless that holds an encoder which
// suits `model`.
absl::StatusOr<VisionSpec> OpenVision(const std::filesystem::path& path, const ModelSpec& model);

// The images whose encoded rows a rank keeps, since steps may take an image's rows in parts.
inline constexpr int kKeptImages = 4;

// The encoder's programs, and its memory on the one rank that runs it.
struct VisionLayout {
  // An image's patches run in bands of `limits.rows`. Attention needs all of them, so each segment
  // runs for every band before the next.
  Program layers;
  Program merger;  // Its rows are tokens, each of kTokenPatches patches.
  OpLimits limits;
  int most_tokens = 0;  // Of an image.

  // Offsets in the encoder's own allocation.
  int64_t pixels = 0;
  int64_t residual = 0;  // For all patches, as are the heads.
  int64_t heads = 0;
  int64_t working = 0;
  int64_t scratch = 0;
  std::array<int64_t, kKeptImages> kept = {};
  int64_t bytes = 0;
};

// Gives only the programs. It cannot fail for what OpenVision has returned.
absl::StatusOr<VisionLayout> EmitVision(ProgramBuilder& builder, const VisionSpec& vision);

// Fills in the rest. `threads` are a CPU rank's, or 0.
void SizeVision(const VisionShape& shape, int most_tokens, int threads, VisionLayout& layout);

}  // namespace yoke
