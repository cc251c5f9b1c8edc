// The host's side of kernels/miss_channel.h: a thread that tells the device where each chosen
// expert is, and has the CPU compute the misses that are not worth fetching. It never calls the
// device's back end.
#pragma once

#include <array>
#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/base/blocking_queue.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/offload/expert_placer.h"
#include "worker/offload/overlap_tuner.h"

namespace yoke {

class MissServer {
 public:
  // Rows that share one request in each layer.
  struct MicroBatch {
    int rows = 0;
    MissRequest request;
    Rows forecast;  // For Warmer::Forecast, if set. The device fills it before each request.
  };
  // One for a whole pass, or two that overlap, by compute stream.
  using MicroBatches = absl::InlinedVector<MicroBatch, kComputeStreams>;

  struct Parts {
    std::span<MissChannel, kComputeStreams> channels;
    int experts_per_row = 0;
    // The server alone uses its cache, from Expect until that pass's result is ready.
    ExpertPlacer::Parts placing;
  };

  // Runs on `cpu`, or anywhere if that is -1.
  MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissBalancer balancer, int cpu);
  ~MissServer();

  // Announces a pass in which each micro-batch sends a request for each layer that the rank holds
  // experts of. `traffic` is what the pass has caused so far. `tuner`, if set, is told of the
  // pass's time.
  std::shared_future<v1::ExpertTraffic> Expect(const MicroBatches& batches,
                                               const v1::ExpertTraffic& traffic,
                                               OverlapTuner* tuner);

  // Any thread may call these.
  bool has_device_given_up() const;
  void Close();

 private:
  using Clock = std::chrono::steady_clock;

  struct Pass {
    MicroBatches batches;
    v1::ExpertTraffic traffic;
    OverlapTuner* tuner = nullptr;
    std::promise<v1::ExpertTraffic> done;
    Clock::time_point start;  // Of the first request.

    int rows() const { return batches.front().rows + (is_overlapped() ? batches.back().rows : 0); }
    bool is_overlapped() const { return batches.size() > 1; }
  };

  // A compute stream's last request.
  struct StreamState {
    uint32_t number = 0;
    size_t requests = 0;  // So far in this pass.
    const HostExpertStore::Layer* layer = nullptr;
    int rows = 0;
    MissBalancer* balancer = nullptr;
    ExpertPlacer::Decision decision;
    bool awaits_cpu = false;
  };

  void Serve(Pass& pass);
  bool AwaitRequest(Pass& pass);
  bool RespondIfRequested(Pass& pass, int stream);
  void Respond(Pass& pass, int stream);
  void TakeForecast(MicroBatch batch);
  std::span<const int> Arriving(int stream) const;
  void Compute(Pass& pass, int stream);

  std::span<Choice> Choices(const MicroBatch& batch) const;

  const std::span<MissChannel, kComputeStreams> channels_;
  const int experts_per_row_;
  const HostExpertStore& store_;
  const std::vector<const HostExpertStore::Layer*> layers_;  // That the rank holds experts of.
  const std::unique_ptr<HostBackend> host_;
  ExpertPlacer placer_;
  MissBalancer balancer_;
  // Overlapped micro-batches slow each other, so their rates are learnt apart.
  MissBalancer overlapped_balancer_;
  CpuPrefetcher prefetcher_;
  std::array<StreamState, kComputeStreams> streams_;
  std::optional<Clock::time_point> computing_until_;  // As predicted.

  BlockingQueue<Pass> passes_;
  std::thread thread_;
};

}  // namespace yoke
