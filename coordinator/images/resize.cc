#include "coordinator/images/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace yoke {
namespace {

constexpr int kWeightBits = 22;

// Catmull-Rom's.
double Cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

// What one pixel of a result takes from the source's pixels along an axis.
struct Filter {
  int first = 0;
  std::vector<int32_t> weights;

  Filter(int index, int from, int to) {
    const double ratio = static_cast<double>(from) / to;
    const double stretch = std::max(ratio, 1.0);
    const double centre = (index + 0.5) * ratio;
    first = std::max(static_cast<int>(std::lround(centre - 2 * stretch)), 0);
    const int end = std::min(static_cast<int>(std::lround(centre + 2 * stretch)), from);
    std::vector<double> exact;
    for (int i = first; i < end; ++i) exact.push_back(Cubic((i + 0.5 - centre) / stretch));
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) {
      weights.push_back(static_cast<int32_t>(std::lround(std::ldexp(weight / sum, kWeightBits))));
    }
  }

  void Apply(const uint8_t* line, int64_t stride, char* out) const {
    int32_t sums[kImageChannels] = {};
    for (int64_t at = first * stride; const int32_t weight : weights) {
      for (int i = 0; i < kImageChannels; ++i) sums[i] += weight * line[at + i];
      at += stride;
    }
    for (int i = 0; i < kImageChannels; ++i) {
      const int32_t rounded = (sums[i] + (1 << (kWeightBits - 1))) >> kWeightBits;
      out[i] = static_cast<char>(std::clamp(rounded, 0, 255));
    }
  }
};

// Scales each row to `width`, and stores it as a column.
std::string ScaleAndTranspose(const PixelView& source, int width) {
  const int64_t height = source.extent.height;
  std::vector<Filter> filters;
  filters.reserve(width);
  for (int x = 0; x < width; ++x) filters.emplace_back(x, source.extent.width, width);
  std::string result(height * width * kImageChannels, 0);
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      filters[x].Apply(source.first + y * source.row_stride, source.column_stride,
                       &result[(x * height + y) * kImageChannels]);
    }
  }
  return result;
}

}  // namespace

Extent TokensFor(Extent pixels, int token_side, int most_tokens) {
  const auto each = [&](const auto& count) {
    return Extent{static_cast<int>(count(pixels.height)), static_cast<int>(count(pixels.width))};
  };
  const auto area = static_cast<double>(pixels.area());
  const double token_area = token_side * token_side;
  const int fewest = std::min(kFewestImageTokens, most_tokens);
  Extent tokens = each([&](double side) { return std::nearbyint(side / token_side); });
  if (tokens.area() > most_tokens) {
    const double divisor = std::sqrt(area / (most_tokens * token_area));
    tokens =
        each([&](double side) { return std::max(std::floor(side / divisor / token_side), 1.0); });
  } else if (tokens.area() < fewest) {
    const double factor = std::sqrt(fewest * token_area / area);
    tokens = each([&](double side) { return std::ceil(side * factor / token_side); });
  }
  // Rounding up can pass a low limit.
  while (tokens.area() > most_tokens)
    --(tokens.height > tokens.width ? tokens.height : tokens.width);
  return tokens;
}

std::string Resize(const PixelView& source, Extent extent) {
  const std::string columns = ScaleAndTranspose(source, extent.width);
  return ScaleAndTranspose({reinterpret_cast<const uint8_t*>(columns.data()),
                            {extent.width, source.extent.height},
                            int64_t{source.extent.height} * kImageChannels,
                            kImageChannels},
                           extent.height);
}

}  // namespace yoke
