// The host's side of kernels/mailbox.h: a thread that tells the device where each chosen expert is,
// and computes those that are not worth fetching. It never calls the device's back end.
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
#include "worker/tiers/expert_placer.h"
#include "worker/tiers/stagger_chooser.h"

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
    int experts_per_row = 0;
    // Its cache is the server's, from Expect until that pass's result is there.
    ExpertPlacer::Parts placing;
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
  using Clock = std::chrono::steady_clock;

  struct Pass {
    Askers askers;
    v1::ExpertTraffic traffic;
    StaggerChooser* chooser = nullptr;
    std::promise<v1::ExpertTraffic> done;
    Clock::time_point start;  // Of the first question.

    int rows() const { return askers.front().rows + (is_staggered() ? askers.back().rows : 0); }
    bool is_staggered() const { return askers.size() > 1; }
  };

  // A queue's last question.
  struct Line {
    uint32_t number = 0;
    size_t questions = 0;  // So far in this pass.
    const ExpertHomes::Layer* layer = nullptr;
    int rows = 0;
    MissDivider* divider = nullptr;
    ExpertPlacer::Division division;
    bool awaits_cpu = false;
  };

  void Serve(Pass& pass);
  bool AwaitQuestion(Pass& pass);
  bool AnswerIfAsked(Pass& pass, int queue);
  void Reply(Pass& pass, int queue);
  void TakeForecast(Asker asker);
  std::span<const int> Arriving(int queue) const;
  void Compute(Pass& pass, int queue);

  std::span<Choice> Choices(const Asker& asker) const;

  const std::span<Mailbox, kQueues> boxes_;
  const int experts_per_row_;
  const ExpertHomes& homes_;
  const std::vector<const ExpertHomes::Layer*> layers_;  // That the rank holds experts of.
  const std::unique_ptr<HostBackend> host_;
  ExpertPlacer placer_;
  MissDivider divider_;
  MissDivider staggered_divider_;  // Halves slow each other, which must not mislead the first.
  Warmer warmer_;
  std::array<Line, kQueues> lines_;
  std::optional<Clock::time_point> computing_until_;  // As predicted.

  BlockingQueue<Pass> passes_;
  std::thread thread_;
};

}  // namespace yoke
