// Finds shards that fit the ranks' memory, and otherwise follow their speed.
#pragma once

#include <map>
#include <string_view>
#include <tuple>
#include <vector>

#include "coordinator/plan/sizing.h"

namespace yoke {

// A way to run a model on given ranks.
struct Strategy {
  std::string_view split;  // Must pass CheckSplit.
  bool offloads = false;
  bool has_draft_head = false;
  // Shards start from the ranks' memory and not their speed, so that all cache a like part of them.
  bool by_room = false;
};

class Balancer {
 public:
  // Both must outlive this, and this its trials.
  Balancer(const PlanInputs& inputs, const v1::Plan& placed);

  bool RoomFollowsSpeed() const { return by_room_ == by_speed_; }

  // Shards that meet `demand`, with as little as possible moved between ranks; or null. The trial
  // has the least sizes for `demand` until the next call.
  Trial* Find(const Strategy& strategy, const Demand& demand);

  // A trial with the least sizes for that context, whose shards leave room for efficient chunks if
  // any do. Fails only as Trial::Shortfall does.
  absl::StatusOr<Trial> Fit(const Strategy& strategy, int context);

 private:
  using Weights = std::vector<double>;  // Each rank's part of the model.

  Trial& Try(const Strategy& strategy, const Weights& weights, const Demand& demand);

  const PlanInputs& inputs_;
  const v1::Plan& placed_;
  const std::vector<Pool> pools_;
  const std::vector<int64_t> rooms_;
  Weights by_speed_, by_room_;
  std::map<std::tuple<std::string_view, bool, bool, Weights>, Trial> trials_;
};

}  // namespace yoke
