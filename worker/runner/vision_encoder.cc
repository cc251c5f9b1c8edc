#include "worker/runner/vision_encoder.h"

#include <algorithm>

namespace yoke {

void VisionEncoder::Encode(ImageGrid grid, std::string_view pixels, Rows out) const {
  backend_.UseScratch(At<std::byte>(layout_.scratch), layout_.limits);
  backend_.CopyIn(pixels.data(), At<std::byte>(layout_.pixels), std::ssize(pixels));
  for (size_t segment = 0; segment < layout_.layers.segments.size(); ++segment) {
    RunInBands(layout_.layers.OpsOf(segment), 1, grid, {});
  }
  RunInBands(layout_.merger.ops, kTokenPatches, grid, out);
}

void VisionEncoder::RunInBands(std::span<const Op> ops, int row_patches, ImageGrid grid,
                               Rows out) const {
  const int patches = grid.tokens() * kTokenPatches;
  const Rows residual = {At<float>(layout_.residual), shape_.hidden};
  const PatchHeads heads = {At<uint16_t>(layout_.heads), patches, shape_.heads,
                            shape_.hidden / shape_.heads};
  for (int first = 0; first < patches; first += layout_.limits.rows) {
    RunOps(ops, {.context = {backend_},
                 .weights = weights_,
                 .batch = {std::min(layout_.limits.rows, patches - first) / row_patches},
                 .activations = {.residual = {RowOf(residual, first)},
                                 .working = {At<float>(layout_.working)},
                                 .output = {RowOf(out, first / row_patches)}},
                 .band = {At<uint8_t>(layout_.pixels), grid, first, heads}});
  }
}

}  // namespace yoke
