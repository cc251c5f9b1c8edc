#include "common/model/vision_layout.h"

#include <algorithm>

namespace yoke {
namespace {

constexpr int64_t kFloatBytes = 4;
constexpr int kBandPatches = 2048;
static_assert(kBandPatches % kPageTokens == 0);

class Encoder {
 public:
  Encoder(ProgramBuilder& builder, const VisionSpec& vision)
      : builder_(builder), shape_(vision.shape), parts_(vision.parts) {}

  Program EmitLayers() const {
    builder_.BeginSegment("patch embedding");
    const op::Packed pixels = {parts_.first_frame.weights.columns};
    builder_.Emit(op::CutPatches{shape_.patch_side, shape_.means, shape_.deviations, pixels});
    builder_.Emit(op::PlacePatches{builder_.Vector(parts_.places), shape_.places_side, residual()});
    Linear(pixels, parts_.first_frame, {residual()});
    Linear(pixels, parts_.second_frame, {residual()});
    for (const VisionParts::Layer& layer : parts_.layers) {
      builder_.BeginSegment("patch heads");
      const op::Rows qkv = NormAndProject(layer.attention_norm, layer.qkv);
      builder_.Emit(op::StorePatchHeads{qkv, builder_.Vector(layer.qkv.biases)});
      builder_.BeginSegment("patch attention and MLP");
      const op::Packed attended = {shape_.hidden};
      builder_.Emit(op::AttendPatches{attended});
      Linear(attended, layer.output, {residual()});
      Mlp(layer.feed_forward_norm, layer.up, layer.down, false, {residual()});
    }
    return builder_.Finish();
  }

  Program EmitMerger() const {
    builder_.BeginSegment("patch merger");
    Mlp(parts_.final_norm, parts_.merge_up, parts_.merge_down, true,
        {{op::Buffer::kOutput, shape_.output_width}, false});
    return builder_.Finish();
  }

 private:
  op::Rows residual() const { return {op::Buffer::kResidual, shape_.hidden}; }

  void Linear(op::Packed input, const Affine& part, const op::Sum& out) const {
    builder_.Emit(op::Gemm{input, builder_.Matrix(WeightSource::Padded(part.weights)), out,
                           builder_.Vector(part.biases)});
  }

  // The op that reads the result adds the biases.
  op::Rows NormAndProject(const Affine& norm, const Affine& part) const {
    const op::Packed normed = {part.weights.columns};
    const op::Rows out = builder_.UnpaddedRows(part.weights.rows);
    builder_.Emit(op::LayerNorm{residual(), builder_.Vector(norm.weights),
                                builder_.Vector(norm.biases), shape_.epsilon, normed});
    Linear(normed, {part.weights}, {out, false});
    return out;
  }

  void Mlp(const Affine& norm, const Affine& up, const Affine& down, bool is_gelu_exact,
           const op::Sum& out) const {
    const op::Rows inner = NormAndProject(norm, up);
    const op::Packed activated = {RoundUp(inner.width, kGroupWeights)};
    builder_.Emit(op::Gelu{inner, builder_.Vector(up.biases), is_gelu_exact, activated});
    Linear(activated, down, out);
  }

  ProgramBuilder& builder_;
  const VisionShape& shape_;
  const VisionParts& parts_;
};

}  // namespace

VisionLayout EmitVision(ProgramBuilder& builder, const VisionSpec& vision) {
  const Encoder encoder(builder, vision);
  return {.layers = encoder.EmitLayers(), .merger = encoder.EmitMerger()};
}

void SizeVision(const VisionShape& shape, int most_tokens, int threads, VisionLayout& layout) {
  const int patches = most_tokens * kTokenPatches;
  layout.most_tokens = most_tokens;
  layout.limits = {.rows = std::min(patches, kBandPatches)};
  for (const Program* program : {&layout.layers, &layout.merger}) {
    RaiseLimits(*program, 0, layout.limits);
  }
  const int working_width =
      std::max(layout.layers.working_width, DivideUp(layout.merger.working_width, kTokenPatches));
  Packer memory;
  layout.pixels = memory.Take(int64_t{most_tokens} * shape.token_bytes());
  layout.residual = memory.Take(kFloatBytes * patches * shape.hidden);
  layout.heads = memory.Take(PatchHeadsBytes(patches, shape.heads));
  layout.working = memory.Take(kFloatBytes * layout.limits.rows * working_width);
  layout.scratch = memory.Take(ScratchBytes(layout.limits, threads));
  for (int64_t& offset : layout.kept) {
    offset = memory.Take(kFloatBytes * most_tokens * shape.output_width);
  }
  layout.bytes = memory.bytes();
}

}  // namespace yoke
