// Turns rows of the last layer's output into tokens: runs the output head, gathers the logits on
// one rank, samples there, and hands the tokens to the ranks that need them.
#pragma once

#include "worker/model_runner.h"

namespace yoke {

// Every rank makes the same calls, within a pass. The results go to LoadedRank::sampled(), on the
// rank that samples. Unless they are withheld, they are also appended to their sequences.
class TokenSampler {
 public:
  // `rank` and `model` must outlive the sampler.
  TokenSampler(LoadedRank& rank, const ModelRunner& model) : rank_(rank), model_(model) {}

  // For each row of a decode batch.
  void SampleAll(int rows, bool withholds_tokens) const;
  // For the outputs of any other.
  void SampleOutputs(const StepBatch& step, bool withholds_tokens, Staging& staging) const;

 private:
  void Sample(int rows, Rows hidden, const RowPlace* places, SampledToken* out,
              bool withholds_tokens) const;

  LoadedRank& rank_;
  const ModelRunner& model_;
};

}  // namespace yoke
