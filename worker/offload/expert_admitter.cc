#include "worker/offload/expert_admitter.h"

#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

using namespace std::chrono_literals;

// From the decision until the first byte moves, and from the last until the device can see it.
constexpr auto kUploadLatency = 10us;
// Uploads are paced so that one in six layers finds one late.
constexpr double kSlowdownIfLate = 1.05;
constexpr double kSlowdownOtherwise = 0.99;
constexpr double kLeastSlowdown = 0.8;
constexpr double kMostSlowdown = 16;

// An expert must beat its victim's score by this factor, or the two would keep changing places.
constexpr float kLeastAdvantage = 1.5F;
// The score from which an expert that is not page-locked is worth a copy through a bounce buffer.
constexpr float kRecurring = 0.25F;

}  // namespace

ExpertAdmitter::ExpertAdmitter(const HostExpertStore& store, ExpertCache& cache,
                               ExpertUploader& uploader, const std::byte** table,
                               double pcie_bytes_per_second)
    : store_(store),
      cache_(cache),
      uploader_(uploader),
      table_(table),
      planned_bytes_per_second_(pcie_bytes_per_second),
      lanes_(std::min(uploader.lanes().staging.count, kMostUploads)),
      best_(store.layers().size(), kNone) {}

ExpertAdmitter::Clock::duration ExpertAdmitter::TimeOf(int id) const {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(
      slowdown_ * static_cast<double>(store_.LayerOf(id).slot_bytes) / planned_bytes_per_second_));
}

void ExpertAdmitter::NoteRequest(const HostExpertStore::Layer& layer, uint32_t landed,
                                 Clock::time_point now) {
  constexpr int kAveragedLayers = 32;
  const Clock::duration since =
      std::min<Clock::duration>(now - last_request_, 2 * layer_time_ + 100us);
  layer_time_ += (since - layer_time_) / kAveragedLayers;
  last_request_ = now;

  Clock::duration under_way{}, longest{};
  bool is_late = false;
  for (size_t i = 0; i < lanes_.size(); ++i) {
    Lane& lane = lanes_[i];
    if (lane.is_taken) cache_.Release(std::exchange(lane, {}).id);
    if (lane.id == kNone) continue;
    if ((landed >> i & 1) != 0) {
      lane.is_taken = store_.LayerOf(lane.id).format == layer.format;
    } else {
      is_late = is_late || lane.is_due;
      under_way += TimeOf(lane.id);
      longest = std::max(longest, TimeOf(lane.id));
    }
    lane.is_due = false;
  }
  slowdown_ = std::clamp(slowdown_ * (is_late ? kSlowdownIfLate : kSlowdownOtherwise),
                         kLeastSlowdown, kMostSlowdown);
  // The device's word corrects the estimate, but does not say how far the oldest upload has got.
  busy_until_ = std::clamp(busy_until_, now + under_way - longest, now + under_way);
}

int ExpertAdmitter::FreeLane(int id, int lanes) const {
  if (store_.Locked(id) == nullptr) lanes = std::min(lanes, uploader_.lanes().bounce_buffers.count);
  for (int lane = 0; lane < lanes; ++lane) {
    if (lanes_[lane].id == kNone) return lane;
  }
  return kNone;
}

bool ExpertAdmitter::Admit(int id, int lane, float most_score, Clock::time_point due) {
  if (lane == kNone) return false;
  const std::optional<ExpertCache::Admitted> admitted = cache_.Admit(id, most_score);
  if (!admitted) return false;
  cache_.Hold(id);
  busy_until_ += TimeOf(id);
  lanes_[lane] = {id, busy_until_ <= due && store_.Locked(id) != nullptr};
  uploader_.Send(
      lane, id,
      admitted->Update(table_, uploader_.lanes().staging[lane], store_.LayerOf(id).format));
  return true;
}

int64_t ExpertAdmitter::AdmitForecast(std::vector<int>& ids, Clock::time_point due) {
  busy_until_ = std::max(busy_until_, Clock::now() + kUploadLatency);
  int64_t bytes = 0;
  std::erase_if(ids, [&](int id) {
    const bool is_sent =
        store_.Locked(id) != nullptr && busy_until_ + TimeOf(id) <= due &&
        Admit(id, FreeLane(id, static_cast<int>(lanes_.size())), ExpertCache::kAnyScore, due);
    if (is_sent) bytes += store_.LayerOf(id).slot_bytes;
    return is_sent;
  });
  return bytes;
}

void ExpertAdmitter::FindBest(const HostExpertStore::Layer& layer) {
  int& best = best_[layer.first_id / store_.layer_experts()] = kNone;
  float best_score = -1;
  for (int id = layer.first_id + layer.held.begin; id < layer.first_id + layer.held.end; ++id) {
    const float score = cache_.Score(id);
    if (score <= best_score || cache_.Find(id) != nullptr) continue;
    if (score < kRecurring && store_.Locked(id) == nullptr) continue;
    best = id;
    best_score = score;
  }
}

// An upload must not hold up the next forecast's, unless the link is too slow for forecasts anyway.
// It may wait in its lane for a layer of its format, so half of the lanes stay free.
int64_t ExpertAdmitter::AdmitBest(const HostExpertStore::Layer& layer, Clock::time_point due) {
  FindBest(layer);
  busy_until_ = std::max(busy_until_, Clock::now() + kUploadLatency);
  const auto merit = [&](int id) {
    return id == kNone || cache_.Find(id) != nullptr ? -1 : cache_.Score(id);
  };
  for (int64_t bytes = 0;;) {
    const int id = std::ranges::max(best_, {}, merit);
    if (merit(id) < 0) return bytes;
    const bool has_time = TimeOf(id) + kUploadLatency > layer_time_
                              ? busy_until_ <= due + kUploadLatency
                              : busy_until_ + TimeOf(id) <= due;
    const int lane = FreeLane(id, DivideUp(static_cast<int>(lanes_.size()), 2));
    if (!has_time || !Admit(id, lane, merit(id) / kLeastAdvantage, due)) return bytes;
    bytes += store_.LayerOf(id).slot_bytes;
    FindBest(store_.LayerOf(id));
  }
}

bool ExpertAdmitter::Cancel() {
  bool has_cancelled = false;
  for (Lane& each : lanes_) {
    const Lane lane = std::exchange(each, {});
    if (lane.id == kNone) continue;
    cache_.Release(lane.id);
    if (lane.is_taken) continue;
    cache_.Evict(lane.id);
    has_cancelled = true;
  }
  if (has_cancelled) uploader_.Drain();
  return has_cancelled;
}

}  // namespace yoke
