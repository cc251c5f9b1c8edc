// Speculative decoding with the model's MTP head, on the rank that samples.
#pragma once

#include <vector>

#include "worker/model_runner.h"

namespace yoke {

namespace internal {
class DraftRequest;
}  // namespace internal

// On a rank without a head, its methods do nothing.
class DraftRunner {
 public:
  // Both must outlive the runner.
  DraftRunner(LoadedRank& rank, const ModelRunner& model) : rank_(rank), model_(model) {}

  // Captures the graph of each depth, for batches of up to `most_sequences`. The rank's places
  // must be padding, up to `most_rows`.
  void Capture(int most_sequences, int most_rows) const;

  // Starts the head's state in a slot that has just got a sequence, unless a checkpoint does.
  void Admit(int slot) const;

  // Brings the head's KV cache up to date with a batch that the model has just run, within its
  // pass. It overwrites the residual.
  void Follow(const Batch& batch) const;

  // Between passes, leaves the draft tokens in LoadedRank::sampled() and in their sequences.
  void Draft(const internal::DraftRequest& draft, Staging& staging);

 private:
  std::byte* StateOf(int slot, const DraftPrograms& head) const;
  void LaunchPrediction(const Program& program, int sequences, int depth) const;
  void Predict(const Program& program, int sequences, int depth) const;

  LoadedRank& rank_;
  const ModelRunner& model_;
  std::vector<RowPlace> places_;  // Kept so that steps allocate nothing.
};

}  // namespace yoke
