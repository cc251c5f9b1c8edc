#include "worker/layers/vocabulary.h"

namespace yoke {

Vocabulary::Vocabulary(const ModelSpec& model, const WeightsLayout& layout, WeightLoader& loader,
                       std::byte* host_embedding)
    : embedding_rows_(layout.embedding_rows),
      head_rows_(layout.vocabulary),
      embedding_scale_(model.embedding_scale),
      epsilon_(model.norm_epsilon),
      embedding_(layout.is_embedding_on_host
                     ? loader.LoadMatrix(layout.embedding.source, host_embedding)
                     : loader.LoadMatrix(layout.embedding)),
      // The head is linear, so scaling its input scales the logits at no cost.
      norm_(loader.LoadVector(layout.final_norm, model.logit_scale)),
      head_(layout.head.source.empty() ? embedding_ : loader.LoadMatrix(layout.head)) {}

void Vocabulary::Embed(const Pass& pass) const {
  if (!embedding_rows_.empty()) {
    pass.backend.Embed(pass.batch, pass.tokens, embedding_, embedding_rows_.begin, embedding_scale_,
                       pass.residual);
  }
  pass.relay.EndBlock();
}

void Vocabulary::Project(Backend& backend, int rows, Rows hidden, Rows logits) const {
  backend.Project(rows, {hidden, norm_, epsilon_}, {&head_, 1},
                  {logits.data + head_rows_.begin, logits.width});
}

}  // namespace yoke
