#include "kernels/formats/dequantise.h"

#include <algorithm>

#include "kernels/formats/formats.h"

namespace yoke {
namespace {

template <class Format>
void DequantiseBlocks(const uint8_t* block, std::span<float> weights) {
  for (size_t next = 0; next < weights.size(); block += formats::kBlockBytes<Format>) {
    const auto head = Format::ReadHead(block);
    for (int group = 0; group < formats::kBlockGroups<Format>; ++group) {
      const auto tile = Format::Unpack(Format::ReadGroup(block, group), head, group);
      for (int i = 0; i < kGroupWeights; ++i)
        weights[next++] = formats::TileWeight<Format>(tile, i);
    }
  }
}

}  // namespace

void Dequantise(WeightType type, const std::byte* blocks, std::span<float> weights) {
  const size_t whole = weights.size() / kGroupWeights * kGroupWeights;
  WithFormat(type, [&]<class Format>(Format) {
    DequantiseBlocks<Format>(reinterpret_cast<const uint8_t*>(blocks), weights.first(whole));
  });
  if (whole == weights.size()) return;
  const auto rest = static_cast<int64_t>(weights.size() - whole);
  std::byte padded[kGroupWeights * sizeof(float)] = {};
  float group[kGroupWeights];
  std::copy_n(blocks + WeightBytes(type, static_cast<int64_t>(whole)), WeightBytes(type, rest),
              padded);
  Dequantise(type, padded, group);
  std::copy_n(group, rest, &weights[whole]);
}

}  // namespace yoke
