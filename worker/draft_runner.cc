#include "worker/draft_runner.h"

#include <array>

#include "proto/step.pb.h"
#include "worker/graph_keys.h"

namespace yoke {

void DraftRunner::Capture(int depth) const {
  if (!rank_.layout.draft || rank_.context.backend.stream() == nullptr) return;
  const Program& program = rank_.layout.draft->predict;
  Predict(program, 0);  // Kernels load on first use, which must not fall within a capture.
  for (int i = 0; i < depth; ++i) LaunchPrediction(program, i);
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
  std::byte* state = StateOf(draft.slot(), head);
  auto* kept = rank_.Activation<std::byte>(&ActivationsLayout::kept_state);
  places_.clear();
  for (int i = 0; i < draft.count(); ++i) {
    places_.push_back({draft.slot(), draft.position() + i});
  }
  staging.Upload<RowPlace>(places_, rank_.places());
  rank_.sequences.SetTokens(places_.front(), std::array{draft.token()}, staging);
  backend.Copy(state, kept, head.state_bytes);
  for (int depth = 0; depth < draft.count(); ++depth) LaunchPrediction(head.predict, depth);
  backend.Copy(kept, state, head.state_bytes);
}

void DraftRunner::LaunchPrediction(const Program& program, int depth) const {
  rank_.context.backend.LaunchGraph(DraftKey(depth), [&] { Predict(program, depth); });
}

// A draft token is sampled with the noise that the model's will have, so it is accepted more often.
void DraftRunner::Predict(const Program& program, int depth) const {
  Pass pass = model_.Bind({1, 1, rank_.places() + depth});
  pass.sampled = rank_.sampled() + depth;
  RunOps(program.ops, pass);
}

}  // namespace yoke
