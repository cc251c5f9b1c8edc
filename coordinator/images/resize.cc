#include "coordinator/images/resize.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <utility>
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
    const int stop = std::min(static_cast<int>(std::lround(centre + 2 * stretch)), from);
    std::vector<double> exact;
    for (int i = first; i < stop; ++i) exact.push_back(Cubic((i + 0.5 - centre) / stretch));
    const double sum = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) {
      weights.push_back(static_cast<int32_t>(std::lround(std::ldexp(weight / sum, kWeightBits))));
    }
  }

  int end() const { return first + static_cast<int>(weights.size()); }
};

std::vector<Filter> Filters(int from, int to) {
  std::vector<Filter> filters;
  filters.reserve(to);
  for (int i = 0; i < to; ++i) filters.emplace_back(i, from, to);
  return filters;
}

uint8_t Level(int32_t sum) {
  return std::clamp((sum + (1 << (kWeightBits - 1))) >> kWeightBits, 0, 255);
}

struct WidthScaler {
  std::vector<Filter> filters;
  RowSink next;
  std::vector<uint8_t> scaled;

  void operator()(std::span<const uint8_t> row) {
    scaled.clear();
    for (const Filter& filter : filters) {
      int32_t sums[kImageChannels] = {};
      for (int at = filter.first * kImageChannels; const int32_t weight : filter.weights) {
        for (int32_t& sum : sums) sum += weight * row[at++];
      }
      for (const int32_t sum : sums) scaled.push_back(Level(sum));
    }
    next(scaled);
  }
};

struct HeightScaler {
  std::vector<Filter> filters;
  RowSink next;
  std::deque<std::vector<int32_t>> open;  // The sums of the rows that have begun, from `done` on.
  size_t done = 0;
  int y = 0;

  void operator()(std::span<const uint8_t> row) {
    for (size_t i = done; i < filters.size() && filters[i].first <= y; ++i) {
      if (i - done == open.size()) open.emplace_back(row.size());
      const int32_t weight = filters[i].weights[y - filters[i].first];
      std::vector<int32_t>& sums = open[i - done];
      for (size_t x = 0; x < row.size(); ++x) sums[x] += weight * row[x];
    }
    for (++y; !open.empty() && filters[done].end() == y; ++done) {
      std::vector<uint8_t> scaled(row.size());
      std::ranges::transform(open.front(), scaled.begin(), Level);
      open.pop_front();
      next(scaled);
    }
  }
};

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

RowSink ScaleWidth(int from, int to, RowSink next) {
  return WidthScaler{Filters(from, to), std::move(next)};
}

RowSink ScaleHeight(int from, int to, RowSink next) {
  return HeightScaler{Filters(from, to), std::move(next)};
}

}  // namespace yoke
