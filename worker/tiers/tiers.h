// The experts of a rank whose device has no room for all of them.
#pragma once

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "common/model/rank_layout.h"
#include "proto/plan.pb.h"
#include "worker/host_pools.h"
#include "worker/runner/weight_loader.h"
#include "worker/tiers/expert_uses.h"

namespace yoke {

// Only the back end's thread may call it, unless a method says otherwise.
class ExpertTiers {
 public:
  virtual ~ExpertTiers() = default;

  // Precedes each pass through the model, also one that Backend::Replay repeats, whose path must be
  // PROMPT_PATH_CPU. Returns `loan_bytes` of the device's memory for the pass to use.
  virtual std::byte* BeginPass(v1::PromptPath path, int rows, int64_t loan_bytes) = 0;

  // These are only for a rank with a cache. The first two stand in for BeginPass, for a window that
  // can be staggered. The first returns whether it is to be.
  virtual bool BeginWindow(int /*rows*/) { return false; }
  virtual void BeginStaggeredWindow(int /*rows*/) {}
  // Follows Backend::UseQueue.
  virtual void UseQueue(int /*queue*/) {}

  // Room on the host for a later layer's router logits, or null if this pass has no use for them.
  virtual Rows forecast() const { return {}; }

  // Follows Route, with its `input`, for each layer in which the pass gives this rank experts.
  // Finds the `experts`, which have no slots yet, and adds them into `sum`. FinishMix must follow,
  // after any other work that need not wait for the host.
  virtual void Mix(int layer, const Batch& batch, const Normed& input, const Routing& routing,
                   Experts experts, const Sum& sum) = 0;
  virtual void FinishMix(const Batch& /*batch*/, const Sum& /*sum*/) {}

  // The result is there by the time that the device has finished the pass, unless that fails.
  virtual std::shared_future<v1::ExpertTraffic> EndPass() = 0;

  // Between passes, takes a part of TierSource::annex away from the experts, or gives it back.
  virtual void Reserve(std::span<std::byte> /*memory*/, bool /*is_reserved*/) {}

  // Any thread may call the rest.

  // Fails if the device has stopped waiting for the host.
  virtual absl::Status status() const { return absl::OkStatus(); }
  // Releases every wait of the device or the host for the other, now and later.
  virtual void Abort() {}

  ExpertUses& uses() { return uses_; }

 protected:
  static std::shared_future<v1::ExpertTraffic> AtOnce(const v1::ExpertTraffic& traffic) {
    std::promise<v1::ExpertTraffic> promise;
    promise.set_value(traffic);
    return promise.get_future();
  }

  ExpertUses uses_;
};

// What tiers are made from. The back end and the pools must outlive them.
struct TierSource {
  Backend& backend;
  HostPools& pools;
  WeightLoader& loader;
  const ModelSpec& model;
  const v1::Plan& plan;
  const v1::RankPlan& rank;
  const RankLayout& layout;
  const std::vector<int>& cpus;         // See MakeCpuBackend.
  std::span<const int64_t> popularity;  // Like ExpertUses::Totals, or empty.
  std::span<std::byte> annex;  // The memory of sequences, which a cache may use if they do not.
};

// For a CPU rank, which computes each expert where it lies.
absl::StatusOr<std::unique_ptr<ExpertTiers>> LoadPooledTiers(const TierSource& source);

// For a rank with an expert cache.
absl::StatusOr<std::unique_ptr<ExpertTiers>> LoadCachedTiers(const TierSource& source);

}  // namespace yoke
