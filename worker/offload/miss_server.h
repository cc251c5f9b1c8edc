// The host's side of kernels/miss_channel.h: a thread that follows the device from layer to layer,
// has the CPU compute the misses, and keeps the cache's contents up to date.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "common/base/blocking_queue.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/link_end.h"
#include "worker/offload/expert_admitter.h"
#include "worker/offload/expert_placer.h"

namespace yoke {

class MissServer {
 public:
  struct Parts {
    MissRequest request;  // Only its memory is used.
    int experts_per_row = 0;
    // The server alone uses the cache and the admitter, from Expect until that pass's result is
    // ready.
    ExpertPlacer::Parts placing;
    ExpertAdmitter* admitter = nullptr;  // Null if experts enter the cache only on demand.
  };

  // Runs on `cpu`, or anywhere if that is -1.
  MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissBalancer balancer, int cpu);
  ~MissServer();

  // Announces a pass that sends a request for each layer that the rank holds experts of. `traffic`
  // is what the pass has caused so far.
  std::shared_future<v1::ExpertTraffic> Expect(int rows, const v1::ExpertTraffic& traffic);

  // Any thread may call these.
  const LinkEnd& link() const { return link_; }
  // What MissState's field should be, by the rates measured so far.
  int most_unasked_misses() const { return most_unasked_misses_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Layer = HostExpertStore::Layer;

  struct Pass {
    int rows = 0;
    v1::ExpertTraffic traffic;
    std::promise<v1::ExpertTraffic> done;
  };

  // The device's last request.
  struct Request {
    uint32_t number = 0;
    size_t index = 0;  // In `layers_`.
    int rows = 0;
    bool awaits_response = false;
    DeviceProgress progress = {};
    std::vector<ExpertCount> chosen, forecast;
    std::vector<MissedPair> missed;
    int64_t fetched_bytes = 0;
    bool is_computed = false;  // In part by the CPU.
    Clock::time_point finished_at;
  };

  void Serve(Pass& pass);
  bool ServeLayer(Pass& pass, size_t index);
  bool TakeList(ReportHead& head, ExpertCount* posted, std::vector<ExpertCount>& list,
                ReportHead* taken = nullptr) const;
  bool TakeRequest();
  bool HasNextRequest() const;
  void LearnFromRequest(Clock::time_point now);
  bool Compute(const ExpertPlacer::Decision& decision);
  void ActOnForecast(Pass& pass, Clock::time_point due);
  Clock::duration& Gap() { return gaps_[last_.index][last_.is_computed ? 1 : 0]; }

  const MissRequest memory_;
  const LinkEnd link_;
  const int experts_per_row_;
  const HostExpertStore& store_;
  const ExpertCache& cache_;
  ExpertAdmitter* const admitter_;
  const std::vector<const Layer*> layers_;  // That the rank holds experts of.
  const std::unique_ptr<HostBackend> host_;
  MissBalancer balancer_;
  CpuPrefetcher prefetcher_;
  ExpertPlacer placer_;

  Request last_;
  // By layer, without and with work for the CPU: the time from finishing a request until the next.
  std::vector<std::array<Clock::duration, 2>> gaps_;
  std::vector<int> expected_misses_;  // Of the next layer, likeliest first.
  std::vector<Choice> choices_;
  std::vector<int> choice_counts_;  // By row.

  std::atomic<int> most_unasked_misses_ = kMaxExperts;
  BlockingQueue<Pass> passes_;
  std::thread thread_;
};

}  // namespace yoke
