#include "worker/draft_runner.h"

#include <algorithm>
#include <array>

#include "proto/step.pb.h"
#include "worker/graph_keys.h"

namespace yoke {

void DraftRunner::Capture(int most_sequences, int most_rows) const {
  if (!rank_.layout.draft || rank_.context.backend.stream() == nullptr) return;
  const Program& program = rank_.layout.draft->predict;
  for (int sequences = 1; sequences <= most_sequences; ++sequences) {
    Predict(program, sequences, 0);  // Kernels load on first use, which a capture forbids.
    for (int depth = 0; depth < std::min(MaxMtpDepth(sequences), most_rows / sequences); ++depth) {
      LaunchPrediction(program, sequences, depth);
    }
  }
}

std::byte* DraftRunner::StateOf(int slot, const DraftPrograms& head) const {
  return reinterpret_cast<std::byte*>(rank_.sequences.state().Of(slot)) + head.state_offset_bytes;
}

// Pages hold no hidden states, so the first row after a cached prefix is joined with zeros, as the
// row at position 0 is. That changes one key and value of the head, and nothing of the model.
void DraftRunner::Admit(int slot) const {
  if (!rank_.layout.draft || rank_.layout.draft->is_checkpointed) return;
  const DraftPrograms& head = *rank_.layout.draft;
  rank_.context.backend.Clear(StateOf(slot, head), head.state_bytes);
}

void DraftRunner::Follow(const Batch& batch) const {
  if (rank_.layout.draft) RunOps(rank_.layout.draft->follow.ops, model_.Bind(batch));
}

// Drafting advances the head's recurrent state, which is put back afterwards.
void DraftRunner::Draft(const internal::DraftRequest& draft, Staging& staging) {
  if (!rank_.layout.draft) return;
  const DraftPrograms& head = *rank_.layout.draft;
  Backend& backend = rank_.context.backend;
  const int count = draft.sequences_size();
  const auto kept_state = [&](int index) {
    return rank_.Activation<std::byte>(&ActivationsLayout::kept_states) + index * head.state_bytes;
  };
  places_.clear();
  for (int depth = 0; depth < draft.depth(); ++depth) {
    for (const auto& each : draft.sequences()) {
      places_.push_back({each.slot(), each.position() + depth});
    }
  }
  staging.Upload<RowPlace>(places_, rank_.places());
  for (int i = 0; i < count; ++i) {
    rank_.sequences.SetTokens(places_[i], std::array{draft.sequences(i).token()}, staging);
    backend.Copy(StateOf(places_[i].slot, head), kept_state(i), head.state_bytes);
  }
  for (int depth = 0; depth < draft.depth(); ++depth) LaunchPrediction(head.predict, count, depth);
  for (int i = 0; i < count; ++i) {
    backend.Copy(kept_state(i), StateOf(places_[i].slot, head), head.state_bytes);
  }
}

void DraftRunner::LaunchPrediction(const Program& program, int sequences, int depth) const {
  rank_.context.backend.LaunchGraph(DraftKey(sequences, depth),
                                    [&] { Predict(program, sequences, depth); });
}

// A draft token is sampled with the noise that the model's will have, so it is accepted more often.
void DraftRunner::Predict(const Program& program, int sequences, int depth) const {
  const int first_row = depth * sequences;
  Pass pass = model_.Bind({sequences, sequences, rank_.places() + first_row});
  pass.sampled = rank_.sampled() + first_row;
  RunOps(program.ops, pass);
}

}  // namespace yoke
