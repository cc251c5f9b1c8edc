// A head for multi-token prediction. At each position it joins the token with the hidden row of the
// position before, and runs one layer of the model's kind, with keys and state of its own.
#pragma once

#include <memory>
#include <span>

#include "worker/layers/vocabulary.h"
#include "worker/models/model.h"

namespace yoke {

class DraftHead {
 public:
  // `model` and `vocabulary` are the rank's. `host_embedding` is as for LoadEmbedding.
  static absl::StatusOr<std::unique_ptr<DraftHead>> Load(const ModelSource& model,
                                                         const DraftHeadLayout& layout,
                                                         const Vocabulary& vocabulary,
                                                         std::byte* host_embedding);

  // For the passes of Follow and of Predict on `rank`, which exchange nothing.
  static Flow FlowOn(int rank, bool predicts);

  // Takes in rows that the model has just run, and spoils their residual.
  void Follow(Pass pass) const;

  // Runs one row that the model has not, and stands in for the model there.
  void Predict(const Pass& pass, Rows logits) const;

  // Its part of a slot's state, which both of those advance.
  std::span<std::byte> StateIn(SlotState states, int slot) const {
    return {reinterpret_cast<std::byte*>(states.Of(slot)) + state_offset_bytes_, state_bytes_};
  }

 private:
  DraftHead(const ModelSource& source, const DraftHeadLayout& layout, const Vocabulary& vocabulary,
            std::byte* host_embedding, std::unique_ptr<Model> layer);

  History HiddenRows(const Pass& pass) const { return pass.HistoryOf(hidden_, pass.residual); }
  void MakeHidden(const Pass& pass, const float* norm) const;
  Operand Join(const Pass& pass) const;
  void RunLayer(const Pass& pass, const Operand& joined) const;

  int64_t state_offset_bytes_;
  size_t state_bytes_;
  int streams_;
  float epsilon_;
  const float* model_norm_;
  Matrix embedding_;
  const float* embedding_norm_;
  const float* stream_norms_;
  Matrix join_;
  HistoryShare hidden_;
  std::unique_ptr<Model> layer_;
  StreamLink final_streams_;
  const float* final_norm_;  // May be null.
  Matrix head_;
};

}  // namespace yoke
