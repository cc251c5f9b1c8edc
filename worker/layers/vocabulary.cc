#include "worker/layers/vocabulary.h"

namespace yoke {

Vocabulary::Vocabulary(const ModelSpec& model, const WeightsLayout& layout, WeightLoader& loader)
    : tokens_(layout.vocabulary),
      embedding_scale_(model.embedding_scale),
      epsilon_(model.norm_epsilon),
      embedding_(loader.LoadMatrix(layout.embedding)),
      // The head is linear, so scaling its input scales the logits at no cost.
      norm_(loader.LoadVector(layout.final_norm, model.logit_scale)),
      head_(model.head.empty() ? embedding_ : loader.LoadMatrix(layout.head)) {}

void Vocabulary::Embed(const Pass& pass) const {
  if (tokens_.empty()) {
    pass.ClearResidual();
  } else {
    pass.backend.Embed(pass.batch, pass.tokens, embedding_, tokens_.begin, embedding_scale_,
                       pass.residual);
  }
  pass.SumOverRanks();
}

void Vocabulary::Project(Backend& backend, int rows, Rows hidden, Rows logits) const {
  if (tokens_.empty()) return;
  backend.Project(rows, {hidden, norm_, epsilon_}, {&head_, 1},
                  {logits.data + tokens_.begin, logits.width});
}

}  // namespace yoke
