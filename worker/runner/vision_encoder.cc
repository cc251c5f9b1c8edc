#include "worker/runner/vision_encoder.h"

#include <algorithm>

namespace yoke {

void VisionEncoder::Encode(ImageGrid grid, std::string_view pixels, Rows out) const {
  const int patches = grid.tokens() * kTokenPatches;
  auto* image = At<uint8_t>(memory, layout.pixels);
  const Rows residual = {At<float>(memory, layout.residual), shape.hidden};
  const PatchHeads heads = {At<uint16_t>(memory, layout.heads), patches, shape.heads,
                            shape.hidden / shape.heads};
  // A row of the ops stands for `row_patches` patches.
  const auto run_in_bands = [&](std::span<const Op> ops, int row_patches) {
    for (int first = 0; first < patches; first += layout.limits.rows) {
      RunOps(ops, {.context = {backend},
                   .weights = weights,
                   .batch = {std::min(layout.limits.rows, patches - first) / row_patches},
                   .activations = {.residual = {RowOf(residual, first)},
                                   .working = {At<float>(memory, layout.working)},
                                   .output = {RowOf(out, first / kTokenPatches)}},
                   .band = {image, grid, first, heads}});
    }
  };
  backend.UseScratch(At<std::byte>(memory, layout.scratch), layout.limits);
  backend.CopyIn(pixels.data(), image, std::ssize(pixels));
  for (size_t i = 0; i < layout.layers.segments.size(); ++i)
    run_in_bands(layout.layers.OpsOf(i), 1);
  run_in_bands(layout.merger.ops, kTokenPatches);
}

}  // namespace yoke
