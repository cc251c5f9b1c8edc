#include "worker/offload/miss_server.h"

#include <algorithm>

#include "common/base/affinity.h"

namespace yoke {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::chrono::microseconds kUsualGap{100};

std::vector<const HostExpertStore::Layer*> HeldLayers(const HostExpertStore& store) {
  std::vector<const HostExpertStore::Layer*> layers;
  for (const HostExpertStore::Layer& layer : store.layers()) {
    if (!layer.held.empty()) layers.push_back(&layer);
  }
  return layers;
}

void AddPcieBytes(int64_t bytes, v1::ExpertTraffic& traffic) {
  traffic.set_pcie_bytes(traffic.pcie_bytes() + bytes);
}

}  // namespace

MissServer::MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissBalancer balancer,
                       int cpu)
    : memory_(parts.request),
      link_(memory_.channel->signals),
      experts_per_row_(parts.experts_per_row),
      store_(parts.placing.store),
      cache_(parts.placing.cache),
      admitter_(parts.admitter),
      layers_(HeldLayers(store_)),
      host_(std::move(host)),
      balancer_(balancer),
      prefetcher_(store_),
      placer_(parts.placing, balancer_, prefetcher_),
      gaps_(layers_.size(), {kUsualGap, kUsualGap}),
      thread_([this, cpu] {
        if (cpu >= 0) SetAllowedCpus({cpu}).IgnoreError();  // The pool's threads were allowed.
        while (std::optional<Pass> pass = passes_.Pop()) Serve(*pass);
      }) {}

MissServer::~MissServer() {
  link_.Close();
  passes_.Close();
  thread_.join();
}

std::shared_future<v1::ExpertTraffic> MissServer::Expect(int rows,
                                                         const v1::ExpertTraffic& traffic) {
  Pass pass{rows, traffic};
  std::shared_future<v1::ExpertTraffic> result = pass.done.get_future();
  passes_.Push(std::move(pass));
  return result;
}

void MissServer::Serve(Pass& pass) {
  for (size_t index = 0; index < layers_.size() && ServeLayer(pass, index);) ++index;
  placer_.EndPass();
  if (!layers_.empty() && pass.rows <= kMaxVerifyRows) {
    most_unasked_misses_ = balancer_.MostUnaskedMisses(layers_[0]->slot_bytes, pass.rows);
  }
  pass.done.set_value(pass.traffic);
}

// Returns false if the link has ended.
bool MissServer::ServeLayer(Pass& pass, size_t index) {
  const Layer& layer = *layers_[index];
  prefetcher_.Prefetch(expected_misses_, pass.rows, [this] { return HasNextRequest(); });
  expected_misses_.clear();
  if (!TakeRequest()) return false;
  const Clock::time_point start = Clock::now();
  LearnFromRequest(start);
  if (admitter_ != nullptr) admitter_->NoteRequest(layer, last_.progress.landed, start);

  MissChannel& channel = *memory_.channel;
  const ExpertPlacer::Decision& decision =
      placer_.Place({layer, last_.chosen, pass.rows, store_.UsesMost(pass.rows * experts_per_row_),
                     last_.awaits_response ? channel.fetches : nullptr},
                    pass.traffic);
  last_.index = index;
  last_.rows = pass.rows;
  last_.fetched_bytes = decision.fetches * layer.slot_bytes;
  last_.is_computed = !decision.hosted.empty();
  if (last_.awaits_response) {
    std::atomic_ref(channel.response)
        .store({last_.number, static_cast<uint16_t>(decision.fetches), last_.is_computed},
               std::memory_order_release);
  }
  store_.ReadAheadAfter(layer, pass.rows * experts_per_row_);

  // Uploads start as the other cores begin to compute, unless the device's fetches need the link.
  if (last_.is_computed) {
    const Seconds busy(balancer_.CpuSeconds(decision.hosted, layer.slot_bytes));
    const Clock::time_point due = start + std::chrono::duration_cast<Clock::duration>(busy) + Gap();
    const auto act = [&] { ActOnForecast(pass, due); };
    if (decision.fetches == 0) store_.threads().SetErrand(std::ref(act));
    const bool is_done = Compute(decision);
    store_.threads().SetErrand(nullptr);
    if (!is_done) return false;
  }
  link_.Finish(last_.number);
  last_.finished_at = Clock::now();
  ActOnForecast(pass, last_.finished_at + Gap());
  if (admitter_ != nullptr && !HasNextRequest()) {
    AddPcieBytes(admitter_->AdmitBest(layer, last_.finished_at + Gap()), pass.traffic);
  }
  return true;
}

bool MissServer::HasNextRequest() const {
  ReportHead& head = memory_.ReportOf(last_.number + 1).head;
  return std::atomic_ref(head).load(std::memory_order_relaxed).number == last_.number + 1;
}

bool MissServer::TakeList(ReportHead& head, ExpertCount* posted, std::vector<ExpertCount>& list,
                          ReportHead* taken) const {
  const std::optional<ReportHead> found = link_.Take(head);
  if (!found) return false;
  if (taken != nullptr) *taken = *found;
  return link_.TakeAll({posted, found->count}, list);
}

bool MissServer::TakeRequest() {
  LayerReport& report = memory_.ReportOf(++last_.number);
  ReportHead head = {};
  if (!TakeList(report.head, report.chosen, last_.chosen, &head)) return false;
  last_.awaits_response = head.awaits_response;
  const std::optional<DeviceProgress> progress = link_.Take(report.progress);
  if (!progress) return false;
  last_.progress = *progress;
  size_t pairs = 0;
  for (const ExpertCount chosen : last_.chosen) pairs += chosen.is_missed ? chosen.count : 0;
  last_.forecast.clear();
  return link_.TakeAll({memory_.missed, pairs}, last_.missed) &&
         (!head.has_forecast || TakeList(report.forecast_head, report.forecast, last_.forecast));
}

// A request tells how long the device took for the one before.
void MissServer::LearnFromRequest(Clock::time_point now) {
  if (last_.rows == 0) return;
  constexpr int kAveragedPasses = 4;
  Clock::duration& gap = Gap();
  gap += (std::min<Clock::duration>(now - last_.finished_at, 2 * gap + kUsualGap / 10) - gap) /
         kAveragedPasses;
  if (const uint32_t nanoseconds = last_.progress.nanoseconds - 1; nanoseconds > 0) {
    balancer_.NoteDevice(last_.rows, last_.fetched_bytes, 1e-9 * nanoseconds);
  }
}

bool MissServer::Compute(const ExpertPlacer::Decision& decision) {
  const Layer& layer = *layers_[last_.index];
  choices_.assign(size_t{1} * last_.rows * experts_per_row_, {-1, 0});
  choice_counts_.assign(last_.rows, 0);
  for (const MissedPair pair : last_.missed) {
    const int row = pair.row_number - 1;
    if (placer_.IsFetched(layer.first_id + pair.expert)) continue;
    choices_[row * experts_per_row_ + choice_counts_[row]++] = {static_cast<int>(pair.expert),
                                                                pair.weight};
  }
  const std::atomic_ref inputs_posted(memory_.channel->inputs_posted);
  if (!link_.Await([&] { return inputs_posted.load() == last_.number; })) return false;
  const Clock::time_point start = Clock::now();
  const Routing routing =
      host_->RouteAs(choices_, memory_.inputs, store_.layer_experts(), experts_per_row_);
  RunMoe(*host_, {.rows = last_.rows}, routing, store_.Hosted(layer),
         {.rows = memory_.outputs, .keep = false});
  balancer_.NoteCpu(decision.hosted, layer.slot_bytes, Seconds(Clock::now() - start).count());
  return true;
}

// Uses up the forecast. What cannot be uploaded in time is left for the CPU to prefetch.
void MissServer::ActOnForecast(Pass& pass, Clock::time_point due) {
  std::vector<ExpertCount>& forecast = last_.forecast;
  if (forecast.empty() || admitter_ == nullptr || HasNextRequest()) return;
  const Layer& next = *layers_[last_.index + 1];
  std::ranges::sort(forecast, std::greater(), [](ExpertCount each) -> int { return each.count; });
  for (const ExpertCount each : forecast) {
    const auto expert = static_cast<int>(each.expert);
    const bool is_held = expert >= next.held.begin && expert < next.held.end;
    if (is_held && cache_.Find(next.first_id + expert) == nullptr) {
      expected_misses_.push_back(next.first_id + expert);
    }
  }
  forecast.clear();
  AddPcieBytes(admitter_->AdmitForecast(expected_misses_, due), pass.traffic);
}

}  // namespace yoke
