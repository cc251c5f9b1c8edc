// Turns steps into work on a rank's back end.
#pragma once

#include <memory>

#include "worker/draft_runner.h"
#include "worker/token_sampler.h"

namespace yoke {

// Only the back end's thread may call it.
class Executor {
 public:
  Executor(std::unique_ptr<LoadedRank> rank, const v1::Plan& plan);

  // Captures a CUDA graph for every size of decode batch and of overlapped verify batch, and for
  // every draft token.
  absl::Status CaptureDecoding();

  // Queues a step that StepChecker has accepted. Its outputs will be at sampled(), in its order,
  // if this rank samples. The result is valid if the step reads offloaded experts.
  absl::StatusOr<std::shared_future<v1::ExpertTraffic>> Queue(const internal::Step& step,
                                                              Staging& staging);

  bool samples() const { return rank_->context.rank == flow_.sampler(); }
  const SampledToken* sampled() const { return rank_->sampled(); }
  ExpertOffload* offload() const { return rank_->offload.get(); }  // May be null.
  const HostPools& pools() const { return *rank_->pools; }

 private:
  void LaunchDecode(int rows, bool withholds_tokens);
  void Decode(int rows, bool withholds_tokens);

  const std::unique_ptr<LoadedRank> rank_;
  const int parallel_;
  const int step_rows_;
  const Flow flow_;
  ModelRunner model_;
  TokenSampler sampler_;
  DraftRunner drafter_;
  StepBatch step_;  // The one being queued.
};

}  // namespace yoke
