#include "worker/offload/miss_balancer.h"

#include <algorithm>
#include <limits>

namespace yoke {
namespace {

constexpr double kUsualDeviceSeconds = 15e-6;
constexpr double kCpuStartSeconds = 12e-6;
constexpr double kResponseSeconds = 8e-6;  // From the device to the host, and back.
constexpr double kUsualFurtherRowPart = 0.4;

// A side that seems too slow to be of use is still tried this often. That keeps its rate known.
constexpr int kMostIdleLayers = 64;

// A moving average that clamps outliers, such as a descheduled thread's.
void Follow(double& average, double sample) {
  constexpr double kRate = 1.0 / 32;
  average += kRate * (std::clamp(sample, average / 2, average * 2) - average);
}

// Bytes that are in the CPU's caches already take less time.
double FirstRows(const MissBalancer::Miss& miss) {
  constexpr double kPrefetchSaving = 0.4;
  return 1 - kPrefetchSaving * miss.prefetched_part;
}

}  // namespace

MissBalancer::MissBalancer(double pcie_bytes_per_second, double cores_bytes_per_second)
    : fetch_cost_(1 / pcie_bytes_per_second),
      first_row_cost_(1 / cores_bytes_per_second),
      further_row_cost_(kUsualFurtherRowPart * first_row_cost_) {
  device_seconds_.fill(kUsualDeviceSeconds);
}

double MissBalancer::CpuCost(const Miss& miss) const {
  return FirstRows(miss) * first_row_cost_ + (miss.rows - 1) * further_row_cost_;
}

double MissBalancer::CpuSeconds(std::span<const Miss> misses, int64_t expert_bytes) const {
  double seconds = kCpuStartSeconds;
  for (const Miss& miss : misses) seconds += static_cast<double>(expert_bytes) * CpuCost(miss);
  return seconds;
}

MissBalancer::Division MissBalancer::Fastest(std::span<const Miss> misses, int most_fetches,
                                             int64_t expert_bytes, int rows) const {
  const auto count = static_cast<int>(misses.size());
  const auto bytes = static_cast<double>(expert_bytes);
  const double device_seconds = device_seconds_[std::min(rows, kMaxVerifyRows) - 1];
  Division best = {count, std::numeric_limits<double>::infinity()};
  double cpu_seconds = 0;
  for (int fetches = count; fetches >= 0; --fetches) {
    if (fetches < count) {
      cpu_seconds = std::max(cpu_seconds, kCpuStartSeconds) + bytes * CpuCost(misses[fetches]);
    }
    const double seconds = std::max(device_seconds + fetches * bytes * fetch_cost_, cpu_seconds);
    if (fetches <= most_fetches && seconds < best.seconds) best = {fetches, seconds};
  }
  return best;
}

int MissBalancer::MostUnaskedMisses(int64_t expert_bytes, int rows) const {
  static constexpr std::array<Miss, size_t{2} * kMaxExpertsPerRow> kMisses;
  constexpr double kLeastSaving = 0.4;
  for (int count = 1; count <= std::ssize(kMisses); ++count) {
    const std::span<const Miss> misses = std::span(kMisses).first(count);
    if (Fastest(misses, count, expert_bytes, rows).seconds + kResponseSeconds <
        (1 - kLeastSaving) * Fastest(misses, 0, expert_bytes, rows).seconds) {
      return count - 1;
    }
  }
  return kMaxExperts;
}

int MissBalancer::Split(std::span<const Miss> misses, int most_fetches, int64_t expert_bytes,
                        int rows) {
  if (most_fetches == 0) return 0;
  const auto count = static_cast<int>(misses.size());
  int best = Fastest(misses, most_fetches, expert_bytes, rows).fetches;
  if (layers_without_fetch_ >= kMostIdleLayers) best = std::max(best, 1);
  if (layers_without_cpu_ >= kMostIdleLayers) best = std::min(best, count - 1);
  layers_without_fetch_ = best > 0 ? 0 : layers_without_fetch_ + 1;
  layers_without_cpu_ = best < count ? 0 : layers_without_cpu_ + 1;
  return best;
}

void MissBalancer::NoteCpu(std::span<const Miss> misses, int64_t expert_bytes, double seconds) {
  const double cost = (seconds - kCpuStartSeconds) / static_cast<double>(expert_bytes);
  double first = 0;
  double further = 0;
  for (const Miss& miss : misses) {
    first += FirstRows(miss);
    further += miss.rows - 1;
  }
  if (further < first) {
    Follow(first_row_cost_, (cost - further * further_row_cost_) / first);
  } else {
    Follow(further_row_cost_, (cost - first * first_row_cost_) / further);
  }
}

// A batch of several rows seldom goes without a fetch, so its compute time is estimated as the rest
// after a short fetch, and at least one row's. A prefill chunk's is unknown, and counts as part of
// a long fetch.
void MissBalancer::NoteDevice(int rows, int64_t fetched_bytes, double seconds) {
  constexpr double kLongFetch = 20;
  const auto bytes = static_cast<double>(fetched_bytes);
  double& device_seconds = device_seconds_[std::clamp(rows, 1, kMaxVerifyRows) - 1];
  const double one_row_seconds = rows == 1 ? 0 : device_seconds_[0];
  if (bytes * fetch_cost_ > kLongFetch * one_row_seconds) {
    Follow(fetch_cost_, (seconds - device_seconds) / bytes);
  } else if (rows <= kMaxVerifyRows) {
    Follow(device_seconds, std::max(seconds - bytes * fetch_cost_, one_row_seconds));
  }
}

}  // namespace yoke
