// A rank's rows of the embedding and of the output head.
#pragma once

#include <functional>

#include "worker/layers/stream_link.h"

namespace yoke {

// `host_embedding` is page-locked room for the embedding, if the layout keeps it on the host.
Matrix LoadEmbedding(const ModelSource& source, std::byte* host_embedding);

class Vocabulary {
 public:
  Vocabulary(const ModelSource& source, std::byte* host_embedding);

  bool has_embedding() const { return !embedding_rows_.empty(); }
  bool has_head() const { return !head_rows_.empty(); }

  const Matrix& embedding() const { return embedding_; }
  const float* norm() const { return norm_; }
  const Matrix& head() const { return head_; }

  // Starts the residual. `amend` may change this rank's term before it is exchanged.
  void Embed(const Pass& pass, const std::function<void()>& amend = nullptr) const;

  // Applies the final norm to `rows` rows of `residual`, and fills this rank's columns of `logits`.
  // Only for a rank that has_head().
  void Project(Backend& backend, int rows, Rows residual, Workspace working, Rows logits) const;

 private:
  Interval embedding_rows_, head_rows_;
  float embedding_scale_;
  float epsilon_;
  Matrix embedding_;
  StreamLink streams_;
  const float* norm_;  // May be null.
  Matrix head_;
};

}  // namespace yoke
