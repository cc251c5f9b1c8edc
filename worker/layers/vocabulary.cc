#include "worker/layers/vocabulary.h"

namespace yoke {

Matrix LoadEmbedding(const ModelSource& source, std::byte* host_embedding) {
  const Placed& embedding = source.layout.embedding;
  return source.layout.is_embedding_on_host
             ? source.loader.LoadMatrix(embedding.source, host_embedding)
             : source.loader.LoadMatrix(embedding);
}

Vocabulary::Vocabulary(const ModelSource& source, std::byte* host_embedding)
    : embedding_rows_(source.layout.embedding_rows),
      head_rows_(source.layout.vocabulary),
      embedding_scale_(source.spec.embedding_scale),
      epsilon_(source.spec.norm_epsilon),
      embedding_(LoadEmbedding(source, host_embedding)),
      streams_(source, source.layout.final_streams),
      // The head is linear, so scaling its input scales the logits at no cost.
      norm_(source.loader.LoadVector(source.layout.final_norm, source.spec.logit_scale)),
      head_(source.layout.head.source.empty() ? embedding_
                                              : source.loader.LoadMatrix(source.layout.head)) {}

void Vocabulary::Embed(const Pass& pass, const std::function<void()>& amend) const {
  if (!embedding_rows_.empty()) {
    pass.backend.Embed(pass.batch, pass.tokens, embedding_, embedding_rows_.begin, embedding_scale_,
                       pass.residual);
  }
  if (amend) amend();
  pass.relay.EndBlock();
}

void Vocabulary::Project(Backend& backend, int rows, Rows residual, Workspace working,
                         Rows logits) const {
  const Rows hidden = streams_.Read(backend, rows, residual, working);
  backend.Project(rows, {hidden, norm_, epsilon_, norm_ != nullptr}, {&head_, 1},
                  {logits.data + head_rows_.begin, logits.width});
}

}  // namespace yoke
