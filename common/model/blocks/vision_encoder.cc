#include "common/model/blocks/vision_encoder.h"

#include <algorithm>
#include <cmath>

#include "common/model/family.h"

namespace yoke {
namespace {

constexpr Family kEncoder = {.architecture = "clip"};
constexpr char kProjectorType[] = "qwen3vl_merger";
constexpr int kMaxEncoderLayers = 256;
constexpr int kMaxPatchSide = 32;
constexpr int kMaxPlacesSide = 256;
constexpr int kMaxVisionWidth = 1 << 15;
constexpr int kBandPatches = 2048;
static_assert(kBandPatches % kPageTokens == 0);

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
      .layers = reader.Count("vision.block_count", kMaxEncoderLayers),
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

// Reads each tensor as it emits the op that uses it.
struct Encoder {
  ProgramBuilder& builder;
  ModelReader& reader;
  const VisionShape& shape;
  const int hidden = shape.hidden;
  const op::Rows residual = {op::Buffer::kResidual, hidden};

  Program EmitLayers() const {
    builder.BeginSegment("patch embedding");
    const int side = shape.patch_side;
    const op::Packed pixels = {kImageChannels * side * side};
    // An image counts as two equal frames of a video.
    const std::array frames = {Filters("v.patch_embd.weight"), Filters("v.patch_embd.weight.1")};
    const TensorView places = reader.Read("v.position_embd.weight",
                                          {int64_t{shape.places_side} * shape.places_side, hidden});
    builder.Emit(op::CutPatches{side, shape.means, shape.deviations, pixels});
    builder.Emit(op::PlacePatches{builder.Vector(places), shape.places_side, residual});
    Gemm(pixels, frames[0], {residual}, Bias("v.patch_embd", hidden));
    Gemm(pixels, frames[1], {residual});
    for (int i = 0; i < shape.layers; ++i) {
      const std::string layer = absl::StrFormat("v.blk.%d.", i);
      builder.BeginSegment("patch heads");
      const op::Rows qkv = NormAndProject(layer + "ln1", layer + "attn_qkv", 3 * hidden, hidden);
      builder.Emit(op::StorePatchHeads{qkv, Bias(layer + "attn_qkv", qkv.width)});
      builder.BeginSegment("patch attention and MLP");
      builder.Emit(op::AttendPatches{{hidden}});
      Linear(layer + "attn_out", hidden, {residual});
      const op::Rows up =
          NormAndProject(layer + "ln2", layer + "ffn_up", shape.inner_width, hidden);
      Gelu(up, layer + "ffn_up", /*is_exact=*/false);
      Linear(layer + "ffn_down", up.width, {residual});
    }
    return builder.Finish();
  }

  Program EmitMerger() const {
    builder.BeginSegment("patch merger");
    const int width = kTokenPatches * hidden;
    Gelu(NormAndProject("v.post_ln", "mm.0", width, width), "mm.0", /*is_exact=*/true);
    Linear("mm.2", width, {{op::Buffer::kOutput, shape.output_width}, false});
    return builder.Finish();
  }

  // Square filters, each as a row.
  TensorView Filters(const char* name) const {
    const int lines = kImageChannels * shape.patch_side;
    const TensorView view =
        reader.Read(name, {hidden, kImageChannels, shape.patch_side, shape.patch_side});
    return {view.data, view.row_stride_bytes * lines, view.type, hidden, view.columns * lines};
  }

  op::Vector Bias(const std::string& name, int size) const {
    return builder.Vector(reader.Vector(name + ".bias", size));
  }

  void Gemm(op::Packed input, const TensorView& weights, op::Sum out, op::Vector bias = {}) const {
    builder.Emit(op::Gemm{input, builder.Matrix(WeightSource::Padded(weights)), out, bias});
  }

  void Linear(const std::string& name, int inputs, const op::Sum& out) const {
    const TensorView weights = reader.Read(name + ".weight", {out.rows.width, inputs});
    Gemm({RoundUp(inputs, kGroupWeights)}, weights, out, Bias(name, out.rows.width));
  }

  // The op that reads the result adds the matrix's biases.
  op::Rows NormAndProject(const std::string& norm, const std::string& name, int outputs,
                          int inputs) const {
    const op::Rows out = builder.UnpaddedRows(outputs);
    builder.Emit(op::LayerNorm{residual,
                               builder.Vector(reader.Vector(norm + ".weight", hidden)),
                               Bias(norm, hidden),
                               shape.epsilon,
                               {inputs}});
    Gemm({inputs}, reader.Read(name + ".weight", {outputs, inputs}), {out, false});
    return out;
  }

  void Gelu(op::Rows input, const std::string& name, bool is_exact) const {
    const op::Packed out = {RoundUp(input.width, kGroupWeights)};
    builder.Emit(op::Gelu{input, Bias(name, input.width), is_exact, out});
  }
};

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

absl::StatusOr<VisionSpec> OpenVision(const std::filesystem::path& path, const ModelSpec& model) {
  if (!model.family->takes_images) {
    return InFile(path, Invalid("the architecture %s takes no images", model.architecture));
  }
  ASSIGN_OR_RETURN(ModelFiles files, OpenModelFiles(path));
  RETURN_IF_ERROR(InFile(path, CheckKind(files.metadata)));
  VisionSpec vision = {.files = std::make_shared<const ModelFiles>(std::move(files))};
  ModelReader reader(*vision.files, *vision.files, kEncoder);
  vision.shape = ReadShape(reader, model);
  reader.RefuseUnsupportedSettings();
  RETURN_IF_ERROR(InFile(path, reader.status()));
  ProgramBuilder trial(KvType::kF16);
  RETURN_IF_ERROR(InFile(path, EmitVision(trial, vision).status()));
  vision.unknown_settings = reader.UnknownSettings();
  RETURN_IF_ERROR(InFile(model.files->path, ReadModelsPart(model, vision)));
  return vision;
}

absl::StatusOr<VisionLayout> EmitVision(ProgramBuilder& builder, const VisionSpec& vision) {
  ModelReader reader(*vision.files, *vision.files, kEncoder);
  const Encoder encoder = {builder, reader, vision.shape};
  VisionLayout layout = {.layers = encoder.EmitLayers(), .merger = encoder.EmitMerger()};
  reader.RequireAllTensorsRead();
  RETURN_IF_ERROR(reader.status());
  return layout;
}

void SizeVision(const VisionShape& shape, int most_tokens, int threads, VisionLayout& layout) {
  const int patches = most_tokens * kTokenPatches;
  layout.most_tokens = most_tokens;
  layout.limits = {.rows = std::min(patches, kBandPatches)};
  RaiseLimits(layout.layers, 0, layout.limits);
  RaiseLimits(layout.merger, 0, layout.limits);
  const int working_width =
      std::max(layout.layers.working_width, DivideUp(layout.merger.working_width, kTokenPatches));
  Packer memory;
  layout.pixels = memory.Take(int64_t{most_tokens} * shape.token_bytes());
  layout.residual = memory.Take(kWordBytes * patches * shape.hidden);
  layout.heads = memory.Take(PatchHeadsBytes(patches, shape.heads));
  layout.working = memory.Take(kWordBytes * layout.limits.rows * working_width);
  layout.scratch = memory.Take(ScratchBytes(layout.limits, threads));
  for (int64_t& offset : layout.kept) {
    offset = memory.Take(kWordBytes * most_tokens * shape.output_width);
  }
  layout.bytes = memory.bytes();
}

}  // namespace yoke
