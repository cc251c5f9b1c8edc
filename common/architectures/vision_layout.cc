#include "common/architectures/vision_layout.h"

#include <algorithm>

namespace yoke {
namespace {

constexpr int64_t kFloatBytes = 4;
constexpr int kBandPatches = 2048;
static_assert(kBandPatches % kPageTokens == 0);

}  // namespace

VisionLayout LayOutVision(const VisionSpec& vision, int most_tokens, int threads,
                          SharePlacer& placer) {
  const VisionShape& shape = vision.shape;
  const int patches = most_tokens * kTokenPatches;
  const OpLimits limits = {
      .rows = std::min(patches, kBandPatches),
      .operand_width = std::max({shape.token_bytes() / kTokenPatches, kTokenPatches * shape.hidden,
                                 RoundUp(shape.inner_width, kGroupWeights)})};
  Packer memory;
  VisionLayout layout = {
      .weights = vision.parts.Map([&](const AffineSpec& part) {
        return PlacedAffine{placer.Padded(part.matrix), placer.Floats(part.scales),
                            placer.Floats(part.biases)};
      }),
      .most_tokens = most_tokens,
      .limits = limits,
      .pixels = memory.Take(int64_t{most_tokens} * shape.token_bytes()),
      .residual = memory.Take(kFloatBytes * patches * shape.hidden),
      .heads = memory.Take(PatchHeadsBytes(patches, shape.heads)),
      .working =
          memory.Take(kFloatBytes * limits.rows * std::max(3 * shape.hidden, shape.inner_width)),
      .scratch =
          memory.Take(threads > 0 ? CpuScratchBytes(limits, threads) : CudaScratchBytes(limits))};
  for (int64_t& offset : layout.kept) {
    offset = memory.Take(kFloatBytes * most_tokens * shape.output_width);
  }
  layout.bytes = memory.bytes();
  return layout;
}

}  // namespace yoke
