#include "common/model/vision_spec.h"

#include <algorithm>
#include <cmath>

#include "common/model/family.h"
#include "common/model/model_spec.h"

namespace yoke {
namespace {

constexpr Family kEncoder = {.architecture = "clip"};
constexpr char kProjectorType[] = "qwen3vl_merger";
constexpr int kMaxLayers = 256;
constexpr int kMaxPatchSide = 32;
constexpr int kMaxPlacesSide = 256;
constexpr int kMaxVisionWidth = 1 << 15;

absl::Status CheckKind(const Metadata& metadata) {
  if (metadata.Text("general.architecture").value_or("") != kEncoder.architecture) {
    return Invalid("this is no mmproj file: it holds no vision encoder");
  }
  const std::string type = metadata.Text("clip.projector_type").value_or("");
  if (type == kProjectorType) return absl::OkStatus();
  return Invalid("clip.projector_type is %s, but Yoke runs only \"%s\"", Quoted(type),
                 kProjectorType);
}

void ReadColours(ModelReader& reader, VisionShape& shape) {
  const auto means = reader.List<double>("vision.image_mean", kImageChannels);
  const auto deviations = reader.List<double>("vision.image_std", kImageChannels);
  for (int i = 0; i < kImageChannels; ++i) {
    shape.means[i] = static_cast<float>(means[i]);
    shape.deviations[i] = static_cast<float>(deviations[i]);
    reader.Require(std::isfinite(shape.means[i]) && std::isnormal(shape.deviations[i]),
                   "%s and %s hold %g and %g, which cannot normalise a pixel",
                   reader.Key("vision.image_mean"), reader.Key("vision.image_std"), means[i],
                   deviations[i]);
  }
}

VisionShape ReadShape(ModelReader& reader, const ModelSpec& model) {
  const int side = reader.Count("vision.patch_size", kMaxPatchSide);
  VisionShape shape = {
      .patch_side = side,
      .places_side = reader.Within("vision.image_size", 2 * side, kMaxPlacesSide * side) / side,
      .hidden = reader.Count("vision.embedding_length", kMaxVisionWidth),
      .heads = reader.Count("vision.attention.head_count", kMaxHeads),
      .inner_width = reader.Count("vision.feed_forward_length", kMaxVisionWidth),
      .output_width = reader.Count("vision.projection_dim", kMaxWidth),
      .epsilon = static_cast<float>(reader.Positive("vision.attention.layer_norm_epsilon"))};
  reader.Require(shape.output_width == model.hidden,
                 "the encoder is another model's: its rows are %d wide, and this model's %d",
                 shape.output_width, model.hidden);
  reader.Require(std::ranges::count(reader.Integers("vision.is_deepstack_layers"), 1) == 0,
                 "the encoder is another model's: it has deepstack layers");
  reader.Within("vision.spatial_merge_size", kTokenSidePatches, kTokenSidePatches,
                kTokenSidePatches);
  reader.Require(reader.Flag("use_gelu", true), "%s is false, but Yoke runs only GELU",
                 reader.Key("use_gelu"));
  reader.Width("vision.embedding_length");
  reader.Require(side % 8 == 0, "%s is %d, but must be a multiple of 8",
                 reader.Key("vision.patch_size"), side);
  reader.Require(
      shape.hidden % (4 * shape.heads) == 0 && shape.hidden / shape.heads <= kPatchHeadDim,
      "%d heads share a width of %d, but each must have a multiple of 4, up to %d", shape.heads,
      shape.hidden, kPatchHeadDim);
  ReadColours(reader, shape);
  return shape;
}

VisionParts ReadParts(ModelReader& reader, const VisionShape& shape) {
  const int hidden = shape.hidden;
  const int merged = kTokenPatches * hidden;
  const auto linear = [&](const std::string& name, int rows, int columns) {
    return Affine{.weights = reader.Matrix(name + ".weight", rows, columns),
                  .biases = reader.Vector(name + ".bias", rows)};
  };
  const auto norm = [&](const std::string& name) {
    return Affine{.weights = reader.Vector(name + ".weight", hidden),
                  .biases = reader.Vector(name + ".bias", hidden)};
  };
  const auto frame = [&](const char* name) {
    return reader.Filters(name, hidden, kImageChannels, shape.patch_side);
  };
  VisionParts parts = {.first_frame = {.weights = frame("v.patch_embd.weight"),
                                       .biases = reader.Vector("v.patch_embd.bias", hidden)},
                       .second_frame = {.weights = frame("v.patch_embd.weight.1")},
                       .places = reader.Matrix("v.position_embd.weight",
                                               shape.places_side * shape.places_side, hidden),
                       .final_norm = norm("v.post_ln"),
                       .merge_up = linear("mm.0", merged, merged),
                       .merge_down = linear("mm.2", shape.output_width, merged)};
  const int layers = reader.Count("vision.block_count", kMaxLayers);
  for (int i = 0; i < layers; ++i) {
    const Prefix layer = Prefix().Numbered("v.blk.", i);
    parts.layers.push_back({norm(layer("ln1")), linear(layer("attn_qkv"), 3 * hidden, hidden),
                            linear(layer("attn_out"), hidden, hidden), norm(layer("ln2")),
                            linear(layer("ffn_up"), shape.inner_width, hidden),
                            linear(layer("ffn_down"), hidden, shape.inner_width)});
  }
  reader.RequireAllTensorsRead();
  return parts;
}

absl::Status ReadModelsPart(const ModelSpec& model, VisionSpec& vision) {
  const Metadata& metadata = model.files->metadata;
  ASSIGN_OR_RETURN(const auto tokens, metadata.Texts("tokenizer.ggml.tokens"));
  for (const auto& [name, id] : {std::pair("<|vision_start|>", &vision.opening),
                                 {"<|image_pad|>", &vision.placeholder},
                                 {"<|vision_end|>", &vision.closing}}) {
    *id = static_cast<int>(std::ranges::find(tokens, name) - tokens.begin());
    if (*id >= std::min<int64_t>(std::ssize(tokens), model.vocabulary)) {
      return Invalid("the vocabulary lacks %s, so the model takes no images", name);
    }
  }
  const std::string key = model.architecture + ".rope.dimension_sections";
  ASSIGN_OR_RETURN(const auto sections, metadata.Integers(key));
  const auto fits = [&](int64_t pairs) { return pairs >= 0 && pairs <= kMaxWidth; };
  if (sections.size() < 3 || !std::ranges::all_of(sections, fits)) {
    return Invalid("%s must give the pairs of time, rows and columns", key);
  }
  return absl::OkStatus();
}

}  // namespace

bool CanTakeImages(const ModelSpec& model) { return model.family->takes_images; }

absl::StatusOr<VisionSpec> OpenVision(const std::filesystem::path& path, const ModelSpec& model) {
  if (!CanTakeImages(model)) {
    return InFile(path, Invalid("the architecture %s takes no images", model.architecture));
  }
  ASSIGN_OR_RETURN(ModelFiles files, OpenModelFiles(path));
  RETURN_IF_ERROR(InFile(path, CheckKind(files.metadata)));
  VisionSpec vision = {.files = std::make_shared<const ModelFiles>(std::move(files))};
  ModelReader reader(*vision.files, *vision.files, kEncoder);
  vision.shape = ReadShape(reader, model);
  reader.RefuseUnsupportedSettings();
  if (reader.status().ok()) vision.parts = ReadParts(reader, vision.shape);
  RETURN_IF_ERROR(InFile(path, reader.status()));
  vision.unknown_settings = reader.UnknownSettings();
  RETURN_IF_ERROR(InFile(model.files->path, ReadModelsPart(model, vision)));
  return vision;
}

}  // namespace yoke
