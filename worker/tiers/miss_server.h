// The host's side of kernels/mailbox.h: a thread that tells the device where each chosen expert is,
// and computes those that are not worth fetching. It never calls the device's back end.
#pragma once

#include <future>
#include <memory>
#include <thread>
#include <vector>

#include "common/blocking_queue.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/tiers/expert_cache.h"
#include "worker/tiers/expert_homes.h"
#include "worker/tiers/miss_divider.h"
#include "worker/tiers/slots.h"
#include "worker/tiers/warmer.h"

namespace yoke {

class MissServer {
 public:
  struct Parts {
    const ExpertHomes& homes;
    ExpertCache& cache;  // The server's, from Expect until that pass's result is there.
    ExpertUses& uses;
    Mail mail;
    int experts_per_row = 0;
    // For Warmer::Forecast. The device fills it before each question of a pass with at most
    // kMostWindowRows rows.
    Rows forecast;
    bool fetches_all = false;
    Slots staging;  // For fetches of experts that are not page-locked.
  };

  // Runs on `cpu`, or anywhere if that is -1.
  MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissDivider divider, int cpu);
  ~MissServer();

  // Announces a pass in which the device asks about each layer that the rank holds experts of.
  // `traffic` is what the pass has caused so far.
  std::shared_future<v1::ExpertTraffic> Expect(int rows, const v1::ExpertTraffic& traffic);

  // Any thread may call these.
  bool has_device_given_up() const;
  void Close();

 private:
  struct Pass {
    int rows = 0;
    v1::ExpertTraffic traffic;
    std::promise<v1::ExpertTraffic> done;
  };

  void Serve(Pass& pass);
  void TakeForecast(int rows);
  bool AwaitQuestion();
  void FindMisses(const ExpertHomes::Layer& layer, Pass& pass);
  bool Promote(const ExpertHomes::Layer& layer);
  int ChooseFetches(const ExpertHomes::Layer& layer, int rows);
  void Reply(const ExpertHomes::Layer& layer, int fetches);
  void Compute(const ExpertHomes::Layer& layer, int rows, int fetches);

  std::span<Choice> Choices(int rows) const;

  const Parts parts_;
  Mailbox& box_;
  std::unique_ptr<HostBackend> host_;
  MissDivider divider_;
  Warmer warmer_;
  uint32_t number_ = 0;
  // Of the last question.
  int last_rows_ = 0;
  int64_t last_fetched_bytes_ = 0;
  std::vector<int> chosen_, misses_;
  std::vector<MissDivider::Miss> demands_;  // Of those misses.
  std::vector<int32_t> counts_;             // By id: the rows of this pass that chose it.

  BlockingQueue<Pass> passes_;
  std::thread thread_;
};

}  // namespace yoke
