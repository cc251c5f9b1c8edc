// The forward pass: binds a rank's program to memory for a batch, and runs it.
#pragma once

#include <span>

#include "worker/loaded_rank.h"
#include "worker/step_batch.h"

namespace yoke {

class ModelRunner {
 public:
  // `rank` and `flow` must outlive the runner.
  ModelRunner(LoadedRank& rank, const Flow& flow);

  // BeginPass and EndPass surround each Forward, also one that a graph launch repeats, and all
  // that reads its result. A large batch borrows its activations from the expert cache. `places`
  // are the batch's, in host memory, and must last until EndPass.
  void BeginPass(v1::PromptPath path, std::span<const RowPlace> places, int decode_rows);
  // The result is valid if the pass read offloaded experts.
  std::shared_future<v1::ExpertTraffic> EndPass();

  // Leaves the last layer's output in the residual.
  void Forward(const Batch& batch, std::span<const StepBatch::ImageChunk> images = {});

  // Binds the memory of the present pass, or else the rank's own.
  Pass Bind(const Batch& batch) const;
  const Activations& activations() const { return activations_; }

 private:
  int RequestedRows(int rows, int decode_rows) const;
  void AwaitNgrams(const Batch& batch);
  void UseMemory(std::byte* memory, const PassLayout& layout);
  void UseOwnMemory();

  LoadedRank& rank_;
  const Flow& flow_;
  const RankLayout& layout_ = rank_.layout;
  Backend& backend_ = rank_.context.backend;

  // Of the pass being queued.
  const Program* program_ = &layout_.forward;
  std::span<const RowPlace> places_;
  Activations activations_;
  std::byte* scratch_ = nullptr;  // Null for the back end's own.
  OpLimits scratch_limits_;

  std::shared_future<v1::ExpertTraffic> last_traffic_;
  std::vector<std::span<const int32_t>> row_tokens_;  // Kept so that steps allocate nothing.
};

}  // namespace yoke
