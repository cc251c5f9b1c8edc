#include "worker/models/vision_encoder.h"

#include <algorithm>

#include "kernels/rowwise/row_op.h"

namespace yoke {

VisionEncoder::VisionEncoder(Backend& backend, const VisionShape& shape, const VisionLayout& layout,
                             WeightLoader& loader, std::byte* memory)
    : backend_(backend),
      shape_(shape),
      limits_(layout.limits),
      weights_(layout.weights.Map([&](const PlacedAffine& part) {
        return Affine{loader.LoadMatrix(part.matrix), loader.LoadVector(part.scales),
                      loader.LoadVector(part.biases)};
      })),
      pixels_(reinterpret_cast<uint8_t*>(memory + layout.pixels)),
      residual_(reinterpret_cast<float*>(memory + layout.residual)),
      heads_(reinterpret_cast<uint16_t*>(memory + layout.heads)),
      working_(reinterpret_cast<float*>(memory + layout.working)),
      scratch_(memory + layout.scratch) {}

template <typename Visit>
void VisionEncoder::ForEachBand(ImageGrid grid, const Visit& visit) const {
  const int patches = grid.tokens() * kTokenPatches;
  for (int first = 0; first < patches; first += limits_.rows) {
    visit(Band{grid,
               first,
               std::min(limits_.rows, patches - first),
               {residual_ + int64_t{first} * shape_.hidden, shape_.hidden}});
  }
}

void VisionEncoder::Encode(ImageGrid grid, std::string_view pixels, Rows out) const {
  backend_.WorkIn(scratch_, limits_);
  backend_.CopyIn(pixels.data(), pixels_, std::ssize(pixels));
  ForEachBand(grid, [&](const Band& band) { Embed(band); });
  for (const Layer& layer : weights_.layers) {
    ForEachBand(grid, [&](const Band& band) { StoreHeads(band, layer); });
    ForEachBand(grid, [&](const Band& band) {
      Attend(band, layer);
      const Rows inner = Project(band, layer.feed_forward_norm, layer.up.matrix);
      ProjectInto(band.rows, Gelu(band.rows, inner, layer.up, false), layer.down, {band.residual});
    });
  }
  ForEachBand(grid, [&](const Band& band) {
    const int tokens = band.rows / kTokenPatches;
    const Rows inner = Project(band, weights_.final_norm, weights_.merge_up.matrix);
    ProjectInto(tokens, Gelu(tokens, inner, weights_.merge_up, true), weights_.merge_down,
                {{RowOf(out, band.first / kTokenPatches), out.width}, false});
  });
}

void VisionEncoder::Embed(const Band& band) const {
  rowwise::CutPatches cut = {.pixels = pixels_,
                             .grid = band.grid,
                             .first = band.first,
                             .side = shape_.patch_side,
                             .out = backend_.NewOperand(weights_.first_frame.matrix.columns)};
  std::ranges::copy(shape_.means, cut.means);
  std::ranges::copy(shape_.deviations, cut.deviations);
  backend_.Apply({band.rows}, cut);
  backend_.Apply({band.rows}, rowwise::PlacePatches{weights_.places.biases, shape_.places_side,
                                                    band.grid, band.first, band.residual});
  ProjectInto(band.rows, cut.out, weights_.first_frame, {band.residual});
  backend_.ProjectInto(band.rows, cut.out, weights_.second_frame.matrix, {band.residual});
}

void VisionEncoder::StoreHeads(const Band& band, const Layer& layer) const {
  const Rows qkv = Project(band, layer.attention_norm, layer.qkv.matrix);
  backend_.Apply({band.rows}, rowwise::StorePatchHeads{qkv, layer.qkv.biases, band.grid, band.first,
                                                       HeadsOf(band.grid)});
}

void VisionEncoder::Attend(const Band& band, const Layer& layer) const {
  const Operand results = backend_.AttendPatches(HeadsOf(band.grid), band.first, band.rows);
  ProjectInto(band.rows, results, layer.output, {band.residual});
}

PatchHeads VisionEncoder::HeadsOf(ImageGrid grid) const {
  return {heads_, grid.tokens() * kTokenPatches, shape_.heads, shape_.hidden / shape_.heads};
}

Rows VisionEncoder::Project(const Band& band, const Affine& norm, const Matrix& matrix) const {
  const Operand normed = backend_.NewOperand(matrix.columns);
  backend_.Apply({band.rows}, rowwise::LayerNorm{band.residual, norm.scales, norm.biases,
                                                 shape_.epsilon, normed});
  const Rows out = {working_, matrix.rows};
  backend_.ProjectInto(band.rows * shape_.hidden / matrix.columns, normed, matrix, {out, false});
  return out;
}

void VisionEncoder::ProjectInto(int rows, const Operand& input, const Affine& part,
                                const Sum& sum) const {
  backend_.ProjectInto(rows, input, part.matrix, sum);
  backend_.Apply({rows}, rowwise::AddBiases{sum.rows, part.biases});
}

Operand VisionEncoder::Gelu(int rows, Rows input, const Affine& part, bool is_exact) const {
  const Operand out = backend_.NewOperand(RoundUp(input.width, kGroupWeights));
  backend_.Apply({rows}, rowwise::Gelu{input, part.biases, is_exact, out});
  return out;
}

}  // namespace yoke
