#include "worker/tiers/miss_divider.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

namespace yoke {
namespace {

constexpr double kUsualDeviceSeconds = 15e-6;
constexpr double kCpuStartSeconds = 6e-6;
constexpr double kUsualFurtherRowPart = 0.4;

// A side that seems too slow to be of use is still tried this often. That keeps its rate known, and
// the cache alive behind a slow bus.
constexpr int kMostIdleLayers = 64;

// One thread that loses its core must not upset the average.
void Follow(double& average, double sample) {
  constexpr double kRate = 1.0 / 32;
  average += kRate * (std::clamp(sample, average / 2, average * 2) - average);
}

}  // namespace

MissDivider::MissDivider(double pcie_bytes_per_second, double cores_bytes_per_second)
    : fetch_cost_(1 / pcie_bytes_per_second),
      first_row_cost_(1 / cores_bytes_per_second),
      further_row_cost_(kUsualFurtherRowPart * first_row_cost_),
      device_seconds_(kUsualDeviceSeconds) {}

double MissDivider::CpuSeconds(int experts, int pairs, int64_t expert_bytes) const {
  if (experts == 0) return 0;
  return kCpuStartSeconds + static_cast<double>(expert_bytes) *
                                (experts * first_row_cost_ + (pairs - experts) * further_row_cost_);
}

int MissDivider::Divide(std::span<const int> rows, int most_fetches, int64_t expert_bytes) {
  const auto misses = static_cast<int>(rows.size());
  if (most_fetches == 0) return 0;
  int best = 0;
  double best_seconds = std::numeric_limits<double>::infinity();
  int pairs = std::reduce(rows.begin(), rows.end());
  for (int fetches = 0; fetches <= most_fetches; ++fetches) {
    const double seconds =
        std::max(device_seconds_ + static_cast<double>(fetches * expert_bytes) * fetch_cost_,
                 CpuSeconds(misses - fetches, pairs, expert_bytes));
    if (seconds < best_seconds) std::tie(best, best_seconds) = std::pair(fetches, seconds);
    if (fetches < misses) pairs -= rows[fetches];
  }
  if (layers_without_fetch_ >= kMostIdleLayers) best = std::max(best, 1);
  if (layers_without_cpu_ >= kMostIdleLayers) best = std::min(best, misses - 1);
  layers_without_fetch_ = best > 0 ? 0 : layers_without_fetch_ + 1;
  layers_without_cpu_ = best < misses ? 0 : layers_without_cpu_ + 1;
  return best;
}

void MissDivider::NoteCpu(int experts, int pairs, int64_t expert_bytes, double seconds) {
  const double cost = (seconds - kCpuStartSeconds) / static_cast<double>(expert_bytes);
  const int further = pairs - experts;
  if (further < experts) {
    Follow(first_row_cost_, (cost - further * further_row_cost_) / experts);
  } else {
    Follow(further_row_cost_, (cost - experts * first_row_cost_) / further);
  }
}

// With more rows, the device's own time is unknown, and counts as part of a long fetch.
void MissDivider::NoteDevice(int rows, int64_t fetched_bytes, double seconds) {
  constexpr double kLongFetch = 20;
  const auto bytes = static_cast<double>(fetched_bytes);
  if (fetched_bytes == 0) {
    if (rows == 1) Follow(device_seconds_, seconds);
  } else if (rows == 1 || bytes * fetch_cost_ > kLongFetch * device_seconds_) {
    Follow(fetch_cost_, (seconds - device_seconds_) / bytes);
  }
}

}  // namespace yoke
