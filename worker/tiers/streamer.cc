#include "worker/tiers/streamer.h"

#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/model/cache_layout.h"

namespace yoke {
namespace {

constexpr int kReadyBay = kBays - 1;
constexpr int kLayersReadAhead = 2;

}  // namespace

Streamer::Streamer(Backend& backend, const ExpertHomes& homes, const std::byte** tables,
                   Slots staging)
    : backend_(backend),
      homes_(homes),
      device_tables_(tables),
      staging_(staging),
      conveyors_{backend.MakeConveyor(), backend.MakeConveyor()} {}

void Streamer::Begin(const ExpertCache& cache, bool is_shared, Slots bays,
                     v1::ExpertTraffic& traffic) {
  bays_ = bays;
  tables_.assign(homes_.ids(), nullptr);
  waves_.clear();
  next_wave_ = next_to_read_ = 0;
  for (int index = 0; const ExpertHomes::Layer& layer : homes_.layers()) {
    PlanLayer(cache, index++, is_shared ? layer.shared : layer.held, traffic);
  }
  backend_.CopyIn(static_cast<const void*>(tables_.data()), static_cast<void*>(device_tables_),
                  std::ssize(tables_) * int64_t{sizeof(void*)});
  StartWave(0);
  StartWave(1);
}

// The waves of a layer are about equally full, since a small one would leave the bus idle.
void Streamer::PlanLayer(const ExpertCache& cache, int index, Interval range,
                         v1::ExpertTraffic& traffic) {
  if (range.empty()) return;
  const ExpertHomes::Layer& layer = homes_.layers()[index];
  const Slots ready = bays_.Part(kReadyBay, kBays);
  int absent = 0;
  for (int expert = range.begin; expert < range.end; ++expert) {
    absent += cache.Find(layer.first_id + expert) == nullptr ? 1 : 0;
  }
  traffic.set_pcie_bytes(traffic.pcie_bytes() + absent * layer.slot_bytes);
  const int wave_slots = DivideUp(absent, std::max(DivideUp(absent, ready.count), 1));

  waves_.push_back({index, range});
  int staged = 0;
  for (int expert = range.begin; expert < range.end; ++expert) {
    const int id = layer.first_id + expert;
    tables_[id] = cache.Find(id);
    CountBytes(tables_[id] != nullptr ? Tier::kVram : homes_.TierOf(id), layer.slot_bytes, traffic);
    if (tables_[id] != nullptr) continue;
    const bool needs_staging = homes_.Locked(id) == nullptr;
    if (std::ssize(waves_.back().absent) == wave_slots ||
        (needs_staging && staged == staging_.Part(0, 2).count)) {
      waves_.back().experts.end = expert;
      waves_.push_back({index, {expert, range.end}});
      staged = 0;
    }
    staged += needs_staging ? 1 : 0;
    tables_[id] = ready[static_cast<int>(waves_.back().absent.size())];
    waves_.back().absent.push_back(id);
  }
}

void Streamer::StartWave(size_t number) {
  if (number >= waves_.size()) return;
  const Wave& wave = waves_[number];
  for (; next_to_read_ < waves_.size(); ++next_to_read_) {
    const Wave& later = waves_[next_to_read_];
    if (later.layer > wave.layer + kLayersReadAhead) break;
    homes_.ReadAhead(homes_.layers()[later.layer], later.experts);
  }
  if (wave.absent.empty()) return;

  const int turn = static_cast<int>(number % 2);
  Conveyor& conveyor = *conveyors_[turn];
  const Slots bay = bays_.Part(turn, kBays);
  std::vector<Fetch> moves;
  std::vector<int> staged;
  std::vector<std::byte*> stages;
  for (const int id : wave.absent) {
    const std::byte* from = homes_.LockedOnHost(id);
    if (from == nullptr) {
      from = stages.emplace_back(staging_.Part(turn, 2)[static_cast<int>(staged.size())]);
      staged.push_back(id);
    }
    moves.push_back({from, bay[static_cast<int>(moves.size())]});
  }
  if (!staged.empty()) {
    conveyor.Wait();
    homes_.Copy(staged, stages);
  }
  conveyor.Start(moves, homes_.layers()[wave.layer].slot_bytes);
}

void Streamer::Mix(const Batch& batch, const Routing& routing, Experts experts, Sum sum) {
  for (const int layer = waves_[next_wave_].layer;
       next_wave_ < waves_.size() && waves_[next_wave_].layer == layer; ++next_wave_) {
    const Wave& wave = waves_[next_wave_];
    const int turn = static_cast<int>(next_wave_ % 2);
    std::vector<Fetch> fetches(wave.absent.size());
    for (int i = 0; i < std::ssize(fetches); ++i) {
      fetches[i] = {bays_.Part(turn, kBays)[i], bays_.Part(kReadyBay, kBays)[i]};
    }
    if (!fetches.empty()) {
      conveyors_[turn]->Join();
      backend_.FetchExperts(fetches, experts, homes_.hidden());
    }
    experts.first = wave.experts.begin;
    experts.end = wave.experts.end;
    MixExperts(backend_, batch, routing, experts, sum);
    sum.keep = true;
    StartWave(next_wave_ + 2);
  }
}

}  // namespace yoke
