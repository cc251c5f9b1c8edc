#include "worker/draft_head.h"

#include <array>

#include "kernels/rowwise/row_op.h"

namespace yoke {
namespace {

Matrix Either(const Matrix& own, const Matrix& otherwise) { return own.rows > 0 ? own : otherwise; }

}  // namespace

absl::StatusOr<std::unique_ptr<DraftHead>> DraftHead::Load(const ModelSource& model,
                                                           const DraftHeadLayout& layout,
                                                           const Vocabulary& vocabulary,
                                                           std::byte* host_embedding) {
  const ModelSource source = {
      *model.spec.draft_head, layout.weights, model.loader, model.cpus, model.rope,
      model.compressed_rope};
  ASSIGN_OR_RETURN(std::unique_ptr<Model> layer, LoadModel(source));
  return std::unique_ptr<DraftHead>(
      new DraftHead(source, layout, vocabulary, host_embedding, std::move(layer)));
}

DraftHead::DraftHead(const ModelSource& source, const DraftHeadLayout& layout,
                     const Vocabulary& vocabulary, std::byte* host_embedding,
                     std::unique_ptr<Model> layer)
    : state_offset_bytes_(layout.state_offset_bytes),
      state_bytes_(layout.state_bytes),
      streams_(source.spec.streams.count),
      epsilon_(source.spec.norm_epsilon),
      model_norm_(vocabulary.norm()),
      embedding_(Either(LoadEmbedding(source, host_embedding), vocabulary.embedding())),
      embedding_norm_(source.loader.LoadVector(layout.join.embedding_norm)),
      stream_norms_(source.loader.LoadVector(layout.join.stream_norms)),
      join_(source.loader.LoadMatrix(layout.join.matrix)),
      hidden_(layout.join.streams),
      layer_(std::move(layer)),
      final_streams_(source, source.layout.final_streams),
      final_norm_(source.loader.LoadVector(source.layout.final_norm)),
      head_(Either(source.loader.LoadMatrix(source.layout.head), vocabulary.head())) {}

// Later positions need nothing of the feed-forward block, so to follow, nobody holds that.
Flow DraftHead::FlowOn(int rank, bool predicts) {
  return {.blocks = {{.holders = {rank}}, {.holders = {predicts ? rank : -1}}}};
}

void DraftHead::Follow(Pass pass) const {
  pass.only_stores = true;
  MakeHidden(pass, model_norm_);
  const Operand joined = Join(pass);
  pass.Remember(HiddenRows(pass));
  RunLayer(pass, joined);
}

void DraftHead::Predict(const Pass& pass, Rows logits) const {
  RunLayer(pass, Join(pass));
  const Rows blend = final_streams_.Read(pass.backend, 1, pass.residual, pass.working);
  pass.backend.Project(1, {blend, final_norm_, epsilon_, final_norm_ != nullptr}, {&head_, 1},
                       logits);
  MakeHidden(pass, final_norm_);
  pass.Remember(HiddenRows(pass));
}

// A single stream is handed on after its final norm, and several are as they are.
void DraftHead::MakeHidden(const Pass& pass, const float* norm) const {
  if (streams_ > 1) return;
  pass.backend.Apply(pass.batch,
                     rowwise::Normalise{{pass.residual, norm, epsilon_}, pass.residual});
}

Operand DraftHead::Join(const Pass& pass) const {
  const Rows embeddings = Workspace(pass.working).Take(join_.rows);
  const Operand joined = pass.backend.NewOperand(join_.columns);
  pass.backend.Embed(pass.batch, pass.tokens, embedding_, 0, 1, embeddings);
  pass.backend.Apply(pass.batch,
                     rowwise::JoinWithPrevious{embeddings, embedding_norm_, HiddenRows(pass),
                                               stream_norms_, epsilon_, joined});
  return joined;
}

void DraftHead::RunLayer(const Pass& pass, const Operand& joined) const {
  std::array<Matrix, kMaxStreams> matrices;
  matrices.fill(join_);
  pass.backend.ProjectEach(pass.batch.rows, joined, std::span(matrices).first(streams_),
                           pass.residual);
  layer_->Run(pass);
}

}  // namespace yoke
