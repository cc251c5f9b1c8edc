// Every weight format, and the way from a WeightType to its struct.
#pragma once

#include "common/base/weight_type.h"
#include "kernels/formats/codebook_quants.h"
#include "kernels/formats/floats.h"
#include "kernels/formats/k_quants.h"
#include "kernels/formats/linear_quants.h"
#include "kernels/formats/lookup_quants.h"
#include "kernels/formats/tile.h"

namespace yoke::formats {

// The block that a format's Read functions take: the file's, or one group of floats.
template <class Format>
inline constexpr int kBlockGroups = CutWeights(Format::kType) / kGroupWeights;
template <class Format>
inline constexpr int kBlockBytes = WeightBytes(Format::kType, CutWeights(Format::kType));

#define YOKE_CHECK_SIZE(name, id, weights, bytes)                                          \
  static_assert(name::kType == WeightType::k##name &&                                      \
                (name::Group::kWords * 4 + name::Group::kSideBytes) * kBlockGroups<name> + \
                        name::Head::kBytes ==                                              \
                    kBlockBytes<name>);
YOKE_WEIGHT_TYPES(YOKE_CHECK_SIZE)
#undef YOKE_CHECK_SIZE

// Returns f(Format{}) for the format of `type`. `f` may be a host or a device function.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
YOKE_PORTABLE decltype(auto) WithFormat(WeightType type, F&& f) {
  switch (type) {
#define YOKE_CASE(name, id, weights, bytes) \
  case WeightType::k##name:                 \
    return f(name{});
    YOKE_WEIGHT_TYPES(YOKE_CASE)
#undef YOKE_CASE
  }
  __builtin_unreachable();
}

// Weight i of a tile.
template <class Format>
YOKE_PORTABLE float TileWeight(const Tile& tile, int i) {
  const auto code = static_cast<int8_t>(tile.codes[i / 4] >> i % 4 * 8);
  const float scaled = tile.scale[i / 16] * static_cast<float>(code);
  return Format::kForm.has_offset ? scaled + tile.offset[i / 16] : scaled;
}

template <class Format>
YOKE_PORTABLE float TileWeight(const FloatTile& tile, int i) {
  return tile.weights[i];
}

}  // namespace yoke::formats

namespace yoke {
using formats::WithFormat;
}  // namespace yoke
