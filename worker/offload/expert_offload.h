// Expert offloading: the experts of a rank whose device has no room for all of them.
#pragma once

#include <future>
#include <memory>
#include <span>
#include <vector>

#include "common/model/rank_layout.h"
#include "proto/plan.pb.h"
#include "worker/host_pools.h"
#include "worker/offload/expert_uses.h"
#include "worker/runner/weight_loader.h"

namespace yoke {

// Only the back end's thread may call it, unless a method says otherwise.
class ExpertOffload {
 public:
  virtual ~ExpertOffload() = default;

  // Precedes each forward pass, also one that a graph launch repeats, whose path must be
  // PROMPT_PATH_CPU. Returns `loan_bytes` of the expert cache's memory for the pass's activations.
  virtual std::byte* BeginPass(v1::PromptPath path, int rows, int64_t loan_bytes) = 0;

  // Precedes Route. Guesses from `input` what the router of the next layer with experts will
  // choose.
  virtual void Forecast(const Batch& /*batch*/, const Normed& /*input*/, const Router& /*router*/) {
  }

  // Follows Route, with its `input`, for each layer in which the pass gives this rank experts.
  // Finds the `experts`, which have no slots yet, and accumulates their outputs into `sum`.
  // AwaitExperts must follow, after any other work that need not wait for the host.
  virtual void RunExperts(int layer, const Batch& batch, const Normed& input,
                          const Routing& routing, Experts experts, const Sum& sum) = 0;
  virtual void AwaitExperts(const Batch& /*batch*/, const Sum& /*sum*/) {}

  // The result is there by the time that the device has finished the pass, unless that fails.
  virtual std::shared_future<v1::ExpertTraffic> EndPass() = 0;

  // Between passes, takes a part of OffloadSource::free_kv_memory away from the expert cache, or
  // gives it back.
  virtual void Reserve(std::span<std::byte> /*memory*/, bool /*is_reserved*/) {}

  // Any thread may call the rest.

  // Fails if the device has stopped waiting for the host, or the file could not be read.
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

// If not null, puts another stream in front of the back end's, so that a test can delay its copies.
using WrapUploads = std::function<std::unique_ptr<UploadStream>(std::unique_ptr<UploadStream>)>;

// What an ExpertOffload is made from. The back end and the pools must outlive it.
struct OffloadSource {
  Backend& backend;
  HostPools& pools;
  WeightLoader& loader;
  const ModelSpec& model;
  const v1::Plan& plan;
  const v1::RankPlan& rank;
  const RankLayout& layout;
  const std::vector<int>& cpus;         // See MakeCpuBackend.
  std::span<const int64_t> popularity;  // Like ExpertUses::Totals, or empty.
  // KV pages and states, which an expert cache may use while no sequence does.
  std::span<std::byte> free_kv_memory;
  WrapUploads wrap_uploads;
};

// For a CPU rank, which computes each expert where it lies.
absl::StatusOr<std::unique_ptr<ExpertOffload>> LoadPooledOffload(const OffloadSource& source);

// For a rank with an expert cache.
absl::StatusOr<std::unique_ptr<ExpertOffload>> LoadCachedOffload(const OffloadSource& source);

}  // namespace yoke
