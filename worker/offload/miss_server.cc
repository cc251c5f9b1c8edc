#include "worker/offload/miss_server.h"

#include <emmintrin.h>

#include <algorithm>
#include <atomic>

#include "common/base/affinity.h"

namespace yoke {
namespace {

using Seconds = std::chrono::duration<double>;

std::vector<const HostExpertStore::Layer*> HeldLayers(const HostExpertStore& store) {
  std::vector<const HostExpertStore::Layer*> layers;
  for (const HostExpertStore::Layer& layer : store.layers()) {
    if (!layer.held.empty()) layers.push_back(&layer);
  }
  return layers;
}

int64_t MissedBytes(const v1::ExpertTraffic& traffic) {
  return traffic.hot_bytes() + traffic.cold_bytes() + traffic.file_bytes();
}

}  // namespace

MissServer::MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissBalancer balancer,
                       int cpu)
    : channels_(parts.channels),
      experts_per_row_(parts.experts_per_row),
      store_(parts.placing.store),
      layers_(HeldLayers(store_)),
      host_(std::move(host)),
      placer_(parts.placing),
      balancer_(balancer),
      overlapped_balancer_(balancer),
      prefetcher_(store_, parts.placing.cache, experts_per_row_),
      thread_([this, cpu] {
        if (cpu >= 0) SetAllowedCpus({cpu}).IgnoreError();  // The pool's threads were allowed.
        while (std::optional<Pass> pass = passes_.Pop()) Serve(*pass);
      }) {}

MissServer::~MissServer() {
  Close();
  passes_.Close();
  thread_.join();
}

std::shared_future<v1::ExpertTraffic> MissServer::Expect(const MicroBatches& batches,
                                                         const v1::ExpertTraffic& traffic,
                                                         OverlapTuner* tuner) {
  Pass pass{batches, traffic, tuner};
  std::shared_future<v1::ExpertTraffic> result = pass.done.get_future();
  passes_.Push(std::move(pass));
  return result;
}

bool MissServer::has_device_given_up() const {
  return std::ranges::any_of(
      channels_, [](MissChannel& channel) { return std::atomic_ref(channel.gave_up).load() != 0; });
}

void MissServer::Close() {
  for (MissChannel& channel : channels_) std::atomic_ref(channel.closed).store(1);
}

std::span<Choice> MissServer::Choices(const MicroBatch& batch) const {
  return {batch.request.choices, size_t{1} * batch.rows * experts_per_row_};
}

void MissServer::Serve(Pass& pass) {
  const size_t expected = pass.batches.size() * layers_.size();
  for (StreamState& state : streams_) state.requests = 0;
  while (streams_[0].requests + streams_[1].requests < expected) {
    if (!pass.is_overlapped()) {
      prefetcher_.Prefetch(*layers_[streams_[0].requests], channels_[0].requested,
                           streams_[0].number);
    }
    if (!AwaitRequest(pass)) break;
    while (streams_[0].awaits_cpu || streams_[1].awaits_cpu)
      Compute(pass, streams_[0].awaits_cpu ? 0 : 1);
  }
  if (pass.tuner != nullptr) {
    pass.tuner->Note({pass.rows(), pass.is_overlapped(), Seconds(Clock::now() - pass.start).count(),
                      MissedBytes(pass.traffic)});
  }
  prefetcher_.Forecast({});  // The last layer has no next.
  placer_.EndPass();
  pass.done.set_value(pass.traffic);
}

// Either stream may come next, since a device need not run them side by side. The device ends this
// wait by giving up, and the rank by closing.
bool MissServer::AwaitRequest(Pass& pass) {
  constexpr int kPollsPerYield = 4096;
  for (int polls = 1;
       !(pass.is_overlapped() && RespondIfRequested(pass, 1)) && !RespondIfRequested(pass, 0);
       ++polls) {
    _mm_pause();
    if (polls < kPollsPerYield) continue;
    if (has_device_given_up() || std::atomic_ref(channels_[0].closed).load() != 0) return false;
    std::this_thread::yield();
    polls = 0;
  }
  return true;
}

bool MissServer::RespondIfRequested(Pass& pass, int stream) {
  const StreamState& state = streams_[stream];
  // A device that has given up runs on without waiting.
  if (std::atomic_ref(channels_[stream].requested).load() != state.number + 1 ||
      state.requests == layers_.size())
    return false;
  if (streams_[0].requests + streams_[1].requests == 0) pass.start = Clock::now();
  Respond(pass, stream);
  return true;
}

void MissServer::Respond(Pass& pass, int stream) {
  const MicroBatch& batch = pass.batches[stream];
  MissChannel& channel = channels_[stream];
  StreamState& state = streams_[stream];
  if (const uint32_t nanoseconds = std::atomic_ref(channel.nanoseconds).load();
      nanoseconds > 0 && state.layer != nullptr) {
    state.balancer->NoteDevice(state.rows,
                               std::ssize(state.decision.fetched) * state.layer->slot_bytes,
                               1e-9 * nanoseconds);
  }
  ++state.number;
  state.layer = layers_[state.requests++];
  state.rows = batch.rows;
  state.balancer = pass.is_overlapped() ? &overlapped_balancer_ : &balancer_;
  TakeForecast(batch);
  std::optional<double> busy_seconds;
  if (computing_until_)
    busy_seconds = std::max(Seconds(*computing_until_ - Clock::now()).count(), 0.0);
  placer_.Place({*state.layer, Choices(batch), batch.rows, pass.rows(), stream, *state.balancer,
                 prefetcher_, busy_seconds, Arriving(1 - stream)},
                channel.placements, state.decision, pass.traffic);
  state.awaits_cpu = !state.decision.hosted.empty();

  MissResponse response = {.number = state.number,
                           .placements = static_cast<uint16_t>(state.decision.placements)};
  response.fetches = state.decision.fetched.size();
  response.host_computes = state.awaits_cpu ? 1 : 0;
  std::atomic_ref(channel.response).store(response, std::memory_order_release);
  store_.ReadAheadAfter(*state.layer, batch.rows * experts_per_row_);
}

// Padding comes last.
void MissServer::TakeForecast(MicroBatch batch) {
  while (batch.rows > 0 && Choices(batch).back().expert < 0) --batch.rows;
  prefetcher_.Forecast({batch.forecast.data, size_t{1} * batch.rows * batch.forecast.width});
}

std::span<const int> MissServer::Arriving(int stream) const {
  const StreamState& state = streams_[stream];
  const bool has_fetched =
      state.requests == 0 || std::atomic_ref(channels_[stream].fetched).load() == state.number;
  return has_fetched ? std::span<const int>() : state.decision.fetched;
}

// The other micro-batch gets its response meanwhile, but only once PCIe is free: sharing it would
// delay both.
void MissServer::Compute(Pass& pass, int stream) {
  const MicroBatch& batch = pass.batches[stream];
  StreamState& state = streams_[stream];
  const std::span<const MissBalancer::Miss> misses = state.decision.hosted;
  const Clock::time_point start = Clock::now();
  computing_until_ = start + std::chrono::duration_cast<Clock::duration>(Seconds(
                                 state.balancer->CpuSeconds(misses, state.layer->slot_bytes)));
  const auto respond_to_other = [&] {
    if (Arriving(stream).empty()) RespondIfRequested(pass, 1 - stream);
  };
  if (pass.is_overlapped()) store_.threads().SetPollHook(std::ref(respond_to_other));
  const Routing routing = host_->RouteAs(Choices(batch), batch.request.inputs,
                                         store_.layer_experts(), experts_per_row_);
  RunMoe(*host_, {.rows = batch.rows}, routing, store_.Hosted(*state.layer),
         {.rows = batch.request.outputs, .keep = false});
  std::atomic_ref(channels_[stream].computed).store(state.number, std::memory_order_release);
  store_.threads().SetPollHook(nullptr);
  computing_until_.reset();
  state.awaits_cpu = false;
  state.balancer->NoteCpu(misses, state.layer->slot_bytes, Seconds(Clock::now() - start).count());
}

}  // namespace yoke
