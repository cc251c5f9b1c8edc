// Decides which of a server's models is loaded, and makes each request wait for its own.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/status.h"

namespace yoke {

class Engine;
struct Frontend;

struct ResidentModel {
  int index = 0;
  int context = 0;
  std::shared_ptr<const Frontend> frontend;
  std::shared_ptr<Engine> engine;
};

// One model is resident at a time, and stays so while any request holds a lease on it.
//
// A load grants all the leases that waited for it. The model then takes further requests for as
// long as its load took, so that clients of two models cannot keep the server swapping all the
// time. After that, new requests queue behind any for another model, the leases drain, and the
// model of the oldest waiting request comes next. So no request waits for more than one turn of
// each other model.
//
// Any thread may call any method.
class ModelLeases {
 public:
  using Clock = std::chrono::steady_clock;

  // An agent sends its next request once a tool has run. A model that is idle for longer than this
  // gives up the rest of its turn.
  static constexpr std::chrono::seconds kToolTime{2};

  // Destroying it gives up the model, or the place in the queue. It must not outlive its issuer.
  class Lease {
   public:
    Lease(ModelLeases& issuer, int model) : issuer_(issuer), model_(model) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    // Null if `patience` runs out first. Fails if the model will not be loaded.
    absl::StatusOr<const ResidentModel*> Await(std::chrono::milliseconds patience) const;

   private:
    friend ModelLeases;

    ModelLeases& issuer_;
    const int model_;
    // The issuer's mutex guards these.
    std::shared_ptr<const ResidentModel> granted_;
    absl::Status refusal_;
  };

  // The resident model is to be unloaded, if there is one, and then this one loaded, if any.
  struct Change {
    std::optional<int> next;
  };

  explicit ModelLeases(std::function<Clock::time_point()> now = Clock::now)
      : now_(std::move(now)) {}

  // Does not wait. Fails with ResourceExhausted if the lease would join `most_waiting` others.
  absl::StatusOr<std::shared_ptr<Lease>> Request(int model, std::optional<int> most_waiting = {});
  int CountWaiting(int model) const;

  // For the one thread that loads. After a change is returned, no model is resident, and a `next`
  // must be answered with SetResident or Refuse before this is called again.
  std::optional<Change> TakeChange(std::optional<Clock::duration> idle_limit);
  void SetResident(std::shared_ptr<const ResidentModel> model);
  // Fails the leases that wait for `model`. A later request asks for another load.
  void Refuse(int model, const absl::Status& reason);
  // There are no more changes, and leases fail unless their model is resident.
  void Close(const absl::Status& reason);

 private:
  // These need the mutex.
  void GrantWaiting();
  void RefuseWaiting(std::optional<int> model, const absl::Status& reason);

  const std::function<Clock::time_point()> now_;

  mutable std::mutex mutex_;  // Guards the rest.
  std::condition_variable answered_;
  std::shared_ptr<const ResidentModel> resident_;
  int holders_ = 0;
  std::vector<Lease*> waiting_;  // The oldest first.
  std::optional<Clock::time_point> change_start_;
  Clock::time_point turn_end_;
  Clock::time_point idle_since_;
  absl::Status closure_;
};

}  // namespace yoke
