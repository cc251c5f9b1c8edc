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
  ~Executor() { Abort(); }

  // Captures a CUDA graph for every size of decode batch and of verify batch, and for every draft
  // token.
  absl::Status CaptureDecoding();

  // Queues a step that StepChecker has accepted. Its outputs will be at sampled(), in its order,
  // if this rank samples. The result is valid if the step reads offloaded experts.
  absl::StatusOr<std::shared_future<v1::ExpertTraffic>> Queue(const internal::Step& step,
                                                              Staging& staging);

  // Does what can be done while the device runs the step that was queued last.
  void UseIdleTime(const internal::Step& step);

  // Any thread may call these two. The first fails if the host has failed the device, whose results
  // are then void. The second releases every wait of either for the other, now and later.
  absl::Status status() const;
  void Abort() const;

  bool samples() const { return rank_->context.rank == flow_.sampler(); }
  const SampledToken* sampled() const { return rank_->sampled(); }
  ExpertOffload* offload() const { return rank_->offload.get(); }  // May be null.
  const HostPools& pools() const { return *rank_->pools; }

 private:
  absl::Status Capture(int rows, const std::function<void()>& work);
  bool IsVerifyGraph(int rows) const;
  void UploadCheckpoints(Staging& staging) const;
  void LaunchVerify(int rows);
  void Verify(int rows);
  void LaunchDecode(int rows, bool withholds_tokens);
  void Decode(int rows, bool withholds_tokens);

  const std::unique_ptr<LoadedRank> rank_;
  const int parallel_;
  const int step_rows_;
  const int most_verify_graph_rows_;  // 0 without drafts.
  const Flow flow_;
  ModelRunner model_;
  TokenSampler sampler_;
  DraftRunner drafter_;
  bool has_captured_ = false;
  StepBatch step_;  // The one being queued.
};

}  // namespace yoke
