// Turns steps into work on a rank's back end.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "worker/layers/vocabulary.h"
#include "worker/models/model.h"
#include "worker/sequences.h"

namespace yoke {

// Owns the rank's weights, activations and sequences. Only the back end's thread may call it.
class Executor {
 public:
  // Allocates all memory, and then loads the weights.
  static absl::StatusOr<std::unique_ptr<Executor>> Load(const RankContext& context,
                                                        const ModelSpec& model,
                                                        const v1::Plan& plan,
                                                        const RankLayout& layout,
                                                        const LoadProgress& progress);

  // Prepares the Replay of every size of decode step.
  absl::Status CaptureDecoding();

  // Queues a step that StepChecker has accepted. Its outputs will be at sampled(), in its order,
  // if this rank samples.
  void Queue(const internal::Step& step, Staging& staging);

  bool samples() const { return context_.rank == flow_.sampler(); }
  const SampledToken* sampled() const { return At<SampledToken>(activations_, offsets_.sampled); }

 private:
  struct Memory {
    Buffer weights, activations;
    Sequences sequences;
  };

  Executor(const RankContext& context, const v1::Plan& plan, const RankLayout& layout,
           Memory memory, const Vocabulary& vocabulary, std::unique_ptr<Model> model);

  void QueueDecoding(const internal::Step& step, Staging& staging);
  void QueueMixed(const internal::Step& step, Staging& staging);
  // Orders a step's rows, fills the vectors below, and returns the number of single rows.
  int Arrange(const internal::Step& step);

  void ReplayDecode(int rows, bool withholds_tokens);
  void Decode(int rows, bool withholds_tokens);
  void Forward(int rows, int single_rows, std::span<const Run> runs);
  void Emit(int rows, Rows hidden, const RowPlace* places, SampledToken* out);
  void AppendTokens(int rows, const RowPlace* places, SampledToken* sampled);

  template <typename T>
  T* Activation(int64_t offset_bytes) const {
    return At<T>(activations_, offset_bytes);
  }
  Rows residual() const { return {Activation<float>(offsets_.residual), limits_.hidden}; }

  RankContext context_;
  OpLimits limits_;
  ActivationsLayout offsets_;
  int parallel_;
  Flow flow_;
  std::vector<Interval> vocabulary_shares_;  // By rank.
  Buffer weights_;
  Buffer activations_;
  Sequences sequences_;
  Vocabulary vocabulary_;
  std::unique_ptr<Model> model_;

  // Of the step being queued, and kept so that steps allocate nothing.
  std::vector<RowPlace> places_;
  std::vector<Run> runs_;
  std::vector<RowPlace> output_places_;
  std::vector<int32_t> output_rows_;
};

}  // namespace yoke
