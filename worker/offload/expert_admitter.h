// Chooses the experts that enter the cache in the background: those that the next layer is forecast
// to miss, if PCIe can deliver them in time, and otherwise the absent ones with the best scores.
#pragma once

#include <array>
#include <chrono>
#include <span>
#include <vector>

#include "worker/offload/expert_cache.h"
#include "worker/offload/expert_uploader.h"

namespace yoke {

// From the moment that an expert is admitted until the device has taken it, the cache holds its
// slot. The device goes on using the evicted expert until then.
class ExpertAdmitter {
 public:
  using Clock = std::chrono::steady_clock;

  // All arguments must outlive the admitter. `table` is the device's slot table.
  ExpertAdmitter(const HostExpertStore& store, ExpertCache& cache, ExpertUploader& uploader,
                 const std::byte** table, double pcie_bytes_per_second);

  // Call it for each request of the device, with its DeviceProgress::landed.
  void NoteRequest(const HostExpertStore::Layer& layer, uint32_t landed, Clock::time_point now);

  // The next two return the bytes that they send. `due` is the time of the device's next request.

  // Admits the first of `ids`, which are absent, as far as they will land in time. Removes those.
  int64_t AdmitForecast(std::vector<int>& ids, Clock::time_point due);
  // Uses the time that is left. The absent experts of `layer` join the candidates.
  int64_t AdmitBest(const HostExpertStore::Layer& layer, Clock::time_point due);

  // Between passes, evicts what the device has not taken. Returns whether there was any; the caller
  // must then clear the inbox and write the table anew.
  bool Cancel();

 private:
  static constexpr int kNone = -1;

  struct Lane {
    int id = kNone;  // While it is in use.
    bool is_due = false;
    bool is_taken = false;
  };

  int FreeLane(int id, int lanes) const;
  Clock::duration TimeOf(int id) const;
  bool Admit(int id, int lane, float most_score, Clock::time_point due);
  void FindBest(const HostExpertStore::Layer& layer);

  const HostExpertStore& store_;
  ExpertCache& cache_;
  ExpertUploader& uploader_;
  const std::byte** table_;
  const double planned_bytes_per_second_;
  double slowdown_ = 1;  // How much longer than planned an upload takes.
  std::vector<Lane> lanes_;
  std::vector<int> best_;  // By layer: the absent expert with the best score, or kNone.
  Clock::time_point last_request_, busy_until_;
  Clock::duration layer_time_{};  // A moving average.
};

}  // namespace yoke
