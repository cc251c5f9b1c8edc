#include "worker/offload/expert_streamer.h"

#include <algorithm>

#include "common/base/arithmetic.h"
#include "common/model/cache_layout.h"

namespace yoke {
namespace {

constexpr int kRepackedBuffer = kStagingBuffers - 1;
constexpr int kLayersReadAhead = 2;

}  // namespace

ExpertStreamer::ExpertStreamer(Backend& backend, const HostExpertStore& store,
                               const std::byte** table, Slots bounce_buffers)
    : backend_(backend),
      store_(store),
      device_table_(table),
      bounce_buffers_(bounce_buffers),
      copy_streams_{backend.MakeCopyStream(), backend.MakeCopyStream()} {}

void ExpertStreamer::Begin(const ExpertCache& cache, bool is_shared, Slots staging,
                           v1::ExpertTraffic& traffic) {
  staging_ = staging;
  table_.assign(store_.ids(), nullptr);
  waves_.clear();
  next_wave_ = next_to_read_ = 0;
  for (int index = 0; const HostExpertStore::Layer& layer : store_.layers()) {
    PlanLayer(cache, index++, is_shared ? layer.shared : layer.held, traffic);
  }
  backend_.CopyIn(static_cast<const void*>(table_.data()), static_cast<void*>(device_table_),
                  std::ssize(table_) * int64_t{sizeof(void*)});
  StartWave(0);
  StartWave(1);
}

// The waves of a layer are about equally full, since a small one would leave PCIe idle.
void ExpertStreamer::PlanLayer(const ExpertCache& cache, int index, Interval range,
                               v1::ExpertTraffic& traffic) {
  if (range.empty()) return;
  const HostExpertStore::Layer& layer = store_.layers()[index];
  const Slots ready = staging_.Part(kRepackedBuffer, kStagingBuffers);
  int absent = 0;
  for (int expert = range.begin; expert < range.end; ++expert) {
    absent += cache.Find(layer.first_id + expert) == nullptr ? 1 : 0;
  }
  traffic.set_pcie_bytes(traffic.pcie_bytes() + absent * layer.slot_bytes);
  const int wave_slots = DivideUp(absent, std::max(DivideUp(absent, ready.count), 1));

  waves_.push_back({index, range});
  int bounced = 0;
  for (int expert = range.begin; expert < range.end; ++expert) {
    const int id = layer.first_id + expert;
    table_[id] = cache.Find(id);
    CountBytes(table_[id] != nullptr ? Tier::kVram : store_.TierOf(id), layer.slot_bytes, traffic);
    if (table_[id] != nullptr) continue;
    const bool needs_bounce = store_.Locked(id) == nullptr;
    if (std::ssize(waves_.back().absent) == wave_slots ||
        (needs_bounce && bounced == bounce_buffers_.Part(0, 2).count)) {
      waves_.back().experts.end = expert;
      waves_.push_back({index, {expert, range.end}});
      bounced = 0;
    }
    bounced += needs_bounce ? 1 : 0;
    waves_.back().bounces |= needs_bounce;
    table_[id] = ready[static_cast<int>(waves_.back().absent.size())];
    waves_.back().absent.push_back(id);
  }
}

// Its slots have no gaps, so that neighbours in the pool make one copy.
Slots ExpertStreamer::StagingOf(size_t wave) const {
  Slots buffer = staging_.Part(static_cast<int>(wave % 2), kStagingBuffers);
  buffer.slot_bytes = store_.layers()[waves_[wave].layer].slot_bytes;
  return buffer;
}

void ExpertStreamer::StartWave(size_t number) {
  if (number >= waves_.size()) return;
  const Wave& wave = waves_[number];
  for (; !store_.lacks_ram() && next_to_read_ < waves_.size(); ++next_to_read_) {
    const Wave& later = waves_[next_to_read_];
    if (later.layer > wave.layer + kLayersReadAhead) break;
    store_.ReadAhead(store_.layers()[later.layer], later.experts);
  }
  if (wave.absent.empty()) return;

  const int turn = static_cast<int>(number % 2);
  CopyStream& copy_stream = *copy_streams_[turn];
  const Slots buffer = StagingOf(number);
  std::vector<Fetch> moves;
  std::vector<int> bounced;
  std::vector<std::byte*> bounce_slots;
  for (const int id : wave.absent) {
    const std::byte* from = store_.LockedOnHost(id);
    if (from == nullptr) {
      from = bounce_slots.emplace_back(
          bounce_buffers_.Part(turn, 2)[static_cast<int>(bounced.size())]);
      bounced.push_back(id);
    }
    moves.push_back({from, buffer[static_cast<int>(moves.size())]});
  }
  if (!bounced.empty()) {
    copy_stream.Wait();
    store_.Copy(bounced, bounce_slots);
  }
  copy_stream.Start(moves, store_.layers()[wave.layer].slot_bytes);
}

void ExpertStreamer::RunExperts(const Batch& batch, const Routing& routing, Experts experts,
                                Sum sum) {
  for (const int layer = waves_[next_wave_].layer;
       next_wave_ < waves_.size() && waves_[next_wave_].layer == layer; ++next_wave_) {
    const Wave& wave = waves_[next_wave_];
    const int turn = static_cast<int>(next_wave_ % 2);
    std::vector<Fetch> fetches(wave.absent.size());
    for (int i = 0; i < std::ssize(fetches); ++i) {
      fetches[i] = {StagingOf(next_wave_)[i], staging_.Part(kRepackedBuffer, kStagingBuffers)[i]};
    }
    if (!fetches.empty()) {
      copy_streams_[turn]->Join();
      backend_.FetchExperts(fetches, experts, store_.hidden());
    }
    // Its staging buffer is free now. But the GPU must have work while bounce buffers are filled.
    const size_t later = next_wave_ + 2;
    const bool starts_now = later < waves_.size() && !waves_[later].bounces;
    if (starts_now) StartWave(later);
    experts.first = wave.experts.begin;
    experts.end = wave.experts.end;
    RunMoe(backend_, batch, routing, experts, sum);
    sum.keep = true;
    if (!starts_now) StartWave(later);
  }
}

}  // namespace yoke
