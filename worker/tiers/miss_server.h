// The host's side of kernels/mailbox.h: a thread that tells the device where each chosen expert is,
// and computes those that are not worth fetching. It never calls the device's back end.
#pragma once

#include <array>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/blocking_queue.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/tiers/expert_cache.h"
#include "worker/tiers/expert_homes.h"
#include "worker/tiers/miss_divider.h"
#include "worker/tiers/slots.h"
#include "worker/tiers/stagger_chooser.h"
#include "worker/tiers/warmer.h"

namespace yoke {

class MissServer {
 public:
  // Rows that ask together.
  struct Asker {
    int rows = 0;
    Mail mail;
    Rows forecast;  // For Warmer::Forecast, if set. The device fills it before each question.
  };
  // A pass's rows, or the halves of a staggered window, by their queues.
  using Askers = absl::InlinedVector<Asker, kQueues>;

  struct Parts {
    std::span<Mailbox, kQueues> boxes;
    const ExpertHomes& homes;
    ExpertCache& cache;  // The server's, from Expect until that pass's result is there.
    ExpertUses& uses;
    int experts_per_row = 0;
    bool fetches_all = false;
    Slots staging;  // For fetches of experts that are not page-locked.
  };

  // Runs on `cpu`, or anywhere if that is -1.
  MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissDivider divider, int cpu);
  ~MissServer();

  // Announces a pass in which each asker asks about each layer that the rank holds experts of.
  // `traffic` is what the pass has caused so far. `chooser`, if set, is told of the pass's time.
  std::shared_future<v1::ExpertTraffic> Expect(const Askers& askers,
                                               const v1::ExpertTraffic& traffic,
                                               StaggerChooser* chooser);

  // Any thread may call these.
  bool has_device_given_up() const;
  void Close();

 private:
  struct Pass {
    Askers askers;
    v1::ExpertTraffic traffic;
    StaggerChooser* chooser = nullptr;
    std::promise<v1::ExpertTraffic> done;

    int rows() const { return askers.front().rows + (is_staggered() ? askers.back().rows : 0); }
    bool is_staggered() const { return askers.size() > 1; }
  };

  // What a queue has last asked.
  struct Line {
    uint32_t number = 0;
    size_t layers_done = 0;  // In this pass.
    int rows = 0;
    MissDivider* divider = nullptr;
    std::vector<int> fetched;
    int64_t fetched_bytes = 0;
  };

  struct Question {
    const ExpertHomes::Layer& layer;
    const Asker& asker;
    int queue;
    MissDivider& divider;
  };

  void Serve(Pass& pass);
  std::optional<int> AwaitQuestion(const Pass& pass);
  void Handle(const Question& question, Pass& pass);
  void TakeForecast(Asker asker);
  void FindMisses(const Question& question, Pass& pass);
  bool Promote(const ExpertHomes::Layer& layer);
  int ChooseFetches(const Question& question);
  void AddArrivingExperts(const Question& question);
  void Reply(const Question& question, int fetches);
  void Compute(const Question& question, int fetches);

  std::span<Choice> Choices(const Asker& asker) const;

  const Parts parts_;
  std::vector<const ExpertHomes::Layer*> layers_;  // That the rank holds experts of.
  std::unique_ptr<HostBackend> host_;
  MissDivider divider_;
  MissDivider staggered_divider_;  // Halves slow each other, which must not mislead the first.
  Warmer warmer_;
  std::array<Line, kQueues> lines_;
  // Of the last question.
  std::vector<int> chosen_, misses_;
  std::vector<MissDivider::Miss> demands_;  // Of those misses.
  // By id.
  std::vector<int32_t> rows_;    // That chose it in the last question,
  std::vector<int32_t> counts_;  // and in this pass.
  std::vector<bool> is_hosted_;  // Whether the last question left it to the CPU.

  BlockingQueue<Pass> passes_;
  std::thread thread_;
};

}  // namespace yoke
