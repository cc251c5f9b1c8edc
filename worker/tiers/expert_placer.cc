#include "worker/tiers/expert_placer.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace yoke {

ExpertPlacer::ExpertPlacer(const Parts& parts)
    : parts_(parts),
      rows_(parts.homes.ids()),
      counts_(parts.homes.ids()),
      is_hosted_(parts.homes.ids()) {}

void ExpertPlacer::Place(const Question& question, Placement* placements, Division& division,
                         v1::ExpertTraffic& traffic) {
  const ExpertHomes::Layer& layer = question.layer;
  FindMisses(question, traffic);
  const int fetches = ChooseFetches(question);
  // Waiting for these could be waiting for ever, on a device that runs one kernel at a time.
  for (const int id : question.arriving) {
    if (rows_[id] == 0) continue;
    misses_.push_back(id);
    demands_.push_back({rows_[id]});
  }
  division.fetched.assign(misses_.begin(), misses_.begin() + fetches);
  division.hosted.assign(demands_.end() - (std::ssize(misses_) - fetches), demands_.end());
  for (const int id : std::span(misses_).subspan(fetches)) is_hosted_[id] = true;
  traffic.set_pcie_bytes(traffic.pcie_bytes() + fetches * layer.slot_bytes);

  int count = 0;
  for (const int id : division.fetched) {
    // Where two queues ask, only a question's first fetch can need the staging.
    const Fetch fetch = {SourceOf(id, question.queue + count), parts_.cache.Admit(id)};
    placements[count++] = {fetch, id - layer.first_id};
  }
  for (const int id : chosen_) {
    if (std::ranges::find(division.fetched, id) != division.fetched.end()) continue;
    std::byte* slot = is_hosted_[id] ? nullptr : parts_.cache.Find(id);
    placements[count++] = {{nullptr, slot}, id - layer.first_id};
  }
  division.placements = count;
  for (Choice& choice : question.choices) {
    if (choice.expert >= 0 && !is_hosted_[layer.first_id + choice.expert]) choice.expert = -1;
  }
}

void ExpertPlacer::EndPass() {
  parts_.cache.EndPass();
  parts_.uses.Collect(counts_);
}

void ExpertPlacer::FindMisses(const Question& question, v1::ExpertTraffic& traffic) {
  const ExpertHomes::Layer& layer = question.layer;
  ExpertCache& cache = parts_.cache;
  for (const int id : chosen_) rows_[id] = 0;
  for (const int id : misses_) is_hosted_[id] = false;
  chosen_.clear();
  misses_.clear();
  demands_.clear();
  for (const Choice& choice : question.choices) {
    const int id = layer.first_id + choice.expert;
    if (choice.expert >= 0 && rows_[id]++ == 0) chosen_.push_back(id);
  }
  cache.BeginLayer(question.queue);
  for (const int id : chosen_) {
    // A window's second half adds no traffic for what the first has chosen.
    const bool is_new = std::exchange(counts_[id], counts_[id] + rows_[id]) == 0;
    const int expert = id - layer.first_id;
    if (expert < layer.held.begin || expert >= layer.held.end) continue;
    cache.Use(id, static_cast<float>(rows_[id]) / static_cast<float>(question.pass_rows));
    const bool hits = cache.Find(id) != nullptr;
    if (is_new) CountBytes(hits ? Tier::kVram : parts_.homes.TierOf(id), layer.slot_bytes, traffic);
    if (!hits) misses_.push_back(id);
  }
}

// Puts first the best miss that is not page-locked, if it recurs so often that a slot is worth the
// extra copy.
bool ExpertPlacer::Promote(const ExpertHomes::Layer& layer) {
  constexpr float kRecurring = 0.25F;
  const auto merit = [&](int id) {
    return parts_.homes.Locked(id) == nullptr ? parts_.cache.Score(id) : 0;
  };
  const auto best = std::ranges::max_element(misses_, {}, merit);
  if (best == misses_.end() || merit(*best) < kRecurring ||
      parts_.cache.Room(layer.slot_bytes) == 0)
    return false;
  std::rotate(misses_.begin(), best, best + 1);
  return true;
}

// Puts those to fetch first: the busiest, the coldest, and the most likely to be needed again.
int ExpertPlacer::ChooseFetches(const Question& question) {
  const ExpertHomes::Layer& layer = question.layer;
  if (parts_.fetches_all) return static_cast<int>(misses_.size());
  const auto is_locked = [&](int id) { return parts_.homes.Locked(id) != nullptr; };
  std::ranges::sort(misses_, std::greater(), [&](int id) {
    return std::tuple(is_locked(id), rows_[id], -question.warmer.WarmBytes(id),
                      parts_.cache.Score(id));
  });
  // The extra copy needs the cores.
  const int promoted = !question.busy_seconds && Promote(layer) ? 1 : 0;
  for (const int id : misses_) {
    demands_.push_back({rows_[id], static_cast<double>(question.warmer.WarmBytes(id)) /
                                       static_cast<double>(layer.slot_bytes)});
  }
  const auto locked = static_cast<int>(std::ranges::count_if(misses_, is_locked));
  const int most = std::min(locked + promoted, parts_.cache.Room(layer.slot_bytes));
  return std::max(question.divider.Divide(demands_, most, layer.slot_bytes, question.rows,
                                          question.busy_seconds.value_or(0)),
                  promoted);
}

const std::byte* ExpertPlacer::SourceOf(int id, int stage) const {
  if (const std::byte* locked = parts_.homes.Locked(id)) return locked;
  std::byte* copy = parts_.staging[stage];
  parts_.homes.Copy({&id, 1}, {&copy, 1});
  return copy;
}

}  // namespace yoke
