// A model family: how its layers are wired from blocks, and what Hugging Face calls its parts.
// Each is one file in families/.
#pragma once

#include <span>
#include <string_view>

#include "common/model/layer_reader.h"

namespace yoke {

// Families and blocks use GGUF's names for settings and tensors. A checkpoint's are found by these.
struct Rename {
  std::string_view gguf, hugging_face;
};

struct HuggingFaceForm {
  std::string_view model_type;      // Empty if Yoke reads only GGUF files of the family.
  std::span<const Rename> renames;  // Beside the usual. Of several for one name, any may serve.
  int default_head_dim = 0;         // 0 for hidden / heads.
};

// The final norm, on a single stream.
Residual OutputNorm(const LayerReader& end);

struct Family {
  std::string_view architecture;  // GGUF's general.architecture.
  HuggingFaceForm hugging_face;

  // Reads the family's own settings for the whole model, after the usual ones. May be null.
  void (*read_settings)(ModelReader& file, ModelSpec& model) = nullptr;
  Layer (*read_layer)(const LayerReader& layer) = nullptr;
  // Reads what lies between the last layer and the output head.
  Residual (*read_output)(const LayerReader& end) = OutputNorm;

  bool has_rope = true;
  bool has_draft_head = false;  // The last two functions also read the layer and the output of MTP.
  bool takes_images = false;    // With the encoder of blocks/vision_encoder.h.
};

// Fails with the name of an unknown architecture, and those of the known ones.
absl::StatusOr<const Family*> FindFamily(const ModelFiles& files);

}  // namespace yoke
