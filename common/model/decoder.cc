#include "common/model/decoder.h"

#include <algorithm>

#include "common/model/blocks/feed_forward.h"
#include "common/model/blocks/ngram_embedding.h"
#include "proto/plan.pb.h"

namespace yoke {
namespace {

using EmitBlock = absl::FunctionRef<void(const op::Normed& input, const op::Sum& out)>;

// Emits the parts of a decoder for one rank.
class Decoder {
 public:
  Decoder(ProgramBuilder& builder, const ModelSpec& model, int rank = 0)
      : builder_(builder), model_(model), rank_(rank), streams_(model.streams) {}
  // For an MTP layer, which may have a single stream where the model has several.
  Decoder(ProgramBuilder& builder, const ModelSpec& model, const Layer& layer)
      : Decoder(builder, model) {
    if (layer.mixer_residual.blend == nullptr) streams_ = 1;
  }

  op::Rows residual() const { return {op::Buffer::kResidual, streams_ * model_.hidden}; }
  op::Streams streams() const { return {residual(), streams_}; }
  op::Rows logits() const { return {op::Buffer::kOutput, model_.vocabulary}; }

  op::Normed Norm(op::Rows rows, const TensorView& weights, float scale = 1) const {
    return {rows, builder_.Vector(weights, scale), model_.norm_epsilon, !weights.empty()};
  }

  // Completes `term` on the ranks that need it next.
  void HandOn(const Block& block, op::Rows term) const {
    if (!block.after.involves(rank_)) return;
    builder_.Emit(op::Collective{block.after, term, block.IsOwnedBy(rank_)});
  }

  void EmitMixer(const Layer& layer, int index, const Block& block, Interval heads) const {
    builder_.BeginSegment(layer.mixer.kind, index);
    if (layer.ngrams != nullptr && block.IsOwnedBy(rank_)) {  // Each to its copy of the streams.
      builder_.Scoped([&] { layer.ngrams->emit(builder_, streams()); });
    }
    AddBlock(layer.mixer_residual, block, false, [&](const op::Normed& input, const op::Sum& out) {
      layer.mixer.emit(builder_, heads, input, out);
    });
  }

  void EmitFfn(const Layer& layer, int index, const Block& block, const FfnShard& shard) const {
    const bool routes = !layer.ffn.experts.empty();
    builder_.BeginSegment(routes ? "MoE" : "FFN", index);
    AddBlock(layer.ffn_residual, block, routes, [&](const op::Normed& input, const op::Sum& out) {
      EmitFeedForward(builder_, layer.ffn, shard, input, out);
    });
  }

  void EmitWholeLayer(const Layer& layer, int index) const {
    const Block alone = {.owners = {rank_}};
    EmitMixer(layer, index, alone, {0, layer.mixer.heads});
    EmitFfn(layer, index, alone,
            {.dense_columns = {0, layer.ffn.dense_width()},
             .experts = {0, layer.ffn.expert_count()},
             .expert_columns = {0, layer.ffn.expert_width()}});
  }

  // Only as much of the layer as later positions need.
  void EmitCacheUpdate(const Layer& layer, int index) const {
    builder_.BeginSegment(layer.mixer.kind, index);
    layer.mixer.emit(builder_, {0, layer.mixer.heads}, Read(layer.mixer_residual), {});
  }

  // The head is linear, so scaling its input scales the logits at no cost.
  void EmitLogits(const Residual& output, const op::Matrix& head, int first_token) const {
    const op::Rows own = logits().From(first_token);
    builder_.Emit(op::NormGemm{Read(output, model_.logit_scale), {head}, own});
    if (model_.logit_cap > 0) builder_.Emit(op::SoftCap{own, head.rows, model_.logit_cap});
  }

  op::Normed Read(const Residual& link, float scale = 1, op::StreamFactors factors = {}) const {
    if (link.blend == nullptr) return Norm(residual(), link.norm, scale);
    if (factors.rows.empty()) factors = {builder_.Rows(op::StreamFactors::kFloats)};
    const op::Rows blend = builder_.Rows(model_.hidden);
    builder_.Scoped([&] { link.blend(builder_, streams(), factors, blend); });
    return Norm(blend, link.norm, scale);
  }

 private:
  // The owners each have all that blocks carry, so the first one's is copied, not summed.
  void HandOnStreams(const Block& block) const {
    HandOn(block, residual());
    if (model_.carried_width == 0) return;
    Exchange copy = {Exchange::Kind::kSend, block.owners.front(), block.after.to};
    if (block.after.spreads()) {
      copy = {Exchange::Kind::kBroadcast, copy.from, 0, block.after.sources, block.after.targets};
    }
    HandOn({{copy.from}, copy}, {op::Buffer::kCarried, model_.carried_width});
  }

  // Where the residual must move to other ranks, only the first owner keeps it in its term, so the
  // exchange is also the residual addition.
  void AddBlock(const Residual& link, const Block& block, bool routes, EmitBlock emit) const {
    if (link.blend != nullptr) return AddToStreams(link, block, routes, emit);
    if (!link.post_norm.empty()) return AddPostNormed(link, block, emit);
    if (block.owners_go_on && block.after.kind == Exchange::Kind::kAllReduce) {
      return AddAllReduced(link, block, emit);
    }
    if (block.IsOwnedBy(rank_)) {
      emit(Read(link), {residual(), block.owners.front() == rank_, model_.residual_scale});
    }
    HandOn(block, residual());
  }

  // Each owner adds the sum of all their outputs to its own copy of the residual.
  void AddAllReduced(const Residual& link, const Block& block, EmitBlock emit) const {
    const op::Rows output = builder_.Rows(model_.hidden);
    if (!block.IsOwnedBy(rank_)) return HandOn(block, output);
    emit(Read(link), {output, false, model_.residual_scale});
    builder_.Emit(op::Collective{.exchange = block.after, .rows = output, .residual = residual()});
  }

  // A post-norm needs the block's whole output, so the ranks sum that first. Unless all that need
  // the new residual have the old one, the first owner alone adds to it, and hands it on.
  void AddPostNormed(const Residual& link, const Block& block, EmitBlock emit) const {
    const auto& [first_norm, second_norm] = link.part_norms;
    const op::Rows parts = builder_.Rows((second_norm.empty() ? 1 : 2) * model_.hidden);
    const op::Rows output = {parts.buffer, model_.hidden, parts.offset};
    if (block.IsOwnedBy(rank_)) emit(Read(link), {output, false});
    const Block adders = block.owners_go_on ? block : Block{{block.owners.front()}, block.after};
    HandOn({block.owners, block.owners_go_on
                              ? block.after
                              : block.AmongOwners(Between(block.owners, adders.owners))},
           parts);
    if (adders.IsOwnedBy(rank_)) {
      if (!second_norm.empty()) {
        builder_.Emit(op::RmsNorm{Norm(output, first_norm), output});
        builder_.Emit(op::RmsNorm{Norm(output.Next(), second_norm), output, true});
      }
      builder_.Emit(
          op::RmsNorm{Norm(output, link.post_norm), residual(), true, builder_.Vector(link.scale)});
    }
    if (!block.owners_go_on) HandOn(adders, residual());
  }

  // If all ranks that need the new streams have the old ones, only the block's output is
  // exchanged, which is narrower.
  void AddToStreams(const Residual& link, const Block& block, bool routes, EmitBlock emit) const {
    const bool is_owner = block.IsOwnedBy(rank_);
    const op::Rows output = builder_.Rows(model_.hidden);
    const op::StreamFactors factors = {builder_.Rows(op::StreamFactors::kFloats)};
    const op::Normed input = is_owner ? Read(link, 1, factors) : op::Normed{output};
    // Each owner blends its own copy of the streams, and near a tie, rounding decides the routing.
    const Exchange agreement =
        block.AmongOwners({Exchange::Kind::kBroadcast, block.owners.front()});
    if (routes && block.owners.size() > 1 && agreement.involves(rank_)) {
      builder_.Emit(
          op::Collective{.exchange = agreement, .rows = input.rows, .is_for_unlike_devices = true});
    }
    if (!is_owner) return block.owners_go_on ? HandOn(block, output) : HandOnStreams(block);
    emit(input, {output, false});
    if (block.owners_go_on) HandOn(block, output);
    builder_.Emit(op::WriteStreams{streams(), output, factors, link.mixes_streams,
                                   block.owners_go_on || block.owners.front() == rank_});
    if (link.after_writing != nullptr) link.after_writing(builder_, streams());
    if (!block.owners_go_on) HandOnStreams(block);
  }

  ProgramBuilder& builder_;
  const ModelSpec& model_;
  int rank_;
  int streams_;
};

// The next layer of which the rank holds experts, or null.
const Layer* NextWithExperts(const ModelSpec& model, const v1::RankPlan& rank, int layer) {
  while (++layer < rank.layers_size()) {
    if (HasExperts(rank.layers(layer))) return &model.layers[layer];
  }
  return nullptr;
}

}  // namespace

Program EmitHead(ProgramBuilder& builder, const ModelSpec& model, const v1::Plan& plan, int rank,
                 const Flow& flow) {
  const Decoder decoder(builder, model);
  std::vector<Interval> shards;
  for (const v1::RankPlan& each : plan.ranks()) shards.push_back(ToInterval(each.vocabulary()));
  builder.BeginSegment("output head");
  if (const Interval rows = shards[rank]; !rows.empty()) {
    decoder.EmitLogits(model.output, builder.Matrix(model.head.CutRows(rows)), rows.begin);
  }
  builder.BeginSegment("sampling");
  const int sampler = flow.sampler();
  if (flow.head_owners.size() > 1)
    builder.Emit(op::GatherLogits{decoder.logits(), sampler, shards});
  if (rank == sampler) builder.Emit(op::Sample{decoder.logits()});
  builder.BeginSegment("next tokens");
  // A model with recurrent state reads tokens in its layers, and halts at them.
  const Exchange tokens = model.has_state && plan.ranks_size() > 1
                              ? Exchange{Exchange::Kind::kBroadcast, sampler}
                              : flow.tokens;
  if (rank == sampler || tokens.involves(rank)) builder.Emit(op::AppendTokens{tokens});
  return builder.Finish();
}

Program EmitForward(ProgramBuilder& builder, const ModelSpec& model, const v1::Plan& plan, int rank,
                    const Flow& flow, ForwardOptions options) {
  const Decoder decoder(builder, model, rank);
  const v1::RankPlan& own = plan.ranks(rank);
  const bool has_cache = own.tiers().has_cache();
  auto block = flow.blocks.begin();

  builder.BeginSegment("embedding");
  if (const Interval rows = ToInterval(EmbeddingRows(own)); !rows.empty()) {
    // An expert cache makes better use of the VRAM.
    builder.Emit(op::Embed{builder.EmbeddingTable(model.embedding.CutRows(rows), has_cache),
                           rows.begin, model.embedding_scale, decoder.residual()});
  }
  if (options.inserts_images) builder.Emit(op::InsertImages{decoder.residual()});
  decoder.HandOn(*block++, decoder.residual());

  for (int index = 0; index < own.layers_size(); ++index) {
    const v1::LayerShare& share = own.layers(index);
    const bool forecasts = has_cache && !plan.exact() && !options.is_shared_path;
    decoder.EmitMixer(model.layers[index], index, *block++, ToInterval(share.heads()));
    decoder.EmitFfn(model.layers[index], index, *block++,
                    {.dense_columns = ToInterval(share.dense_columns()),
                     .experts = ToInterval(share.experts()),
                     .expert_columns = ToInterval(share.expert_columns()),
                     .shared_path_experts = ToInterval(share.shared_experts()),
                     .is_shared_path = options.is_shared_path,
                     .is_offloaded = own.has_tiers(),
                     .forecast = forecasts ? NextWithExperts(model, own, index) : nullptr});
  }
  return builder.Finish();
}

// At each position the head joins the token's embedding with the hidden state of the position
// before, and runs one layer of the model's kind.
DraftPrograms EmitDraftHead(ProgramBuilder& builder, const ModelSpec& model, const Flow& flow,
                            bool on_gpu) {
  const DraftHead& head = *model.draft_head;
  const Decoder decoder(builder, model, head.layer);
  const int streams = decoder.streams().count;
  const auto index = static_cast<int>(model.layers.size());
  const op::Rows residual = decoder.residual();
  const op::Matrix output = builder.Matrix(head.head);
  const op::Matrix embedding = builder.EmbeddingTable(head.embedding, on_gpu);
  const op::Packed joined = {2 * model.hidden, streams};
  const int norm_copies = residual.width / (head.hidden_norm.rows * head.hidden_norm.columns);

  DraftPrograms programs = {.state_offset_bytes = builder.state_bytes(),
                            .is_checkpointed = model.has_state};
  // Each pipeline stage can have a verify batch in flight.
  const int kept_rows = programs.is_checkpointed ? 2 : flow.stages * kMaxVerifyRows;
  const auto hidden = [&] {
    return builder.History("hidden state", residual, residual.width, kept_rows);
  };
  // A single stream is handed on after its final norm, and several as they are.
  const auto finish_hidden = [&](const Decoder& from, const Residual& link) {
    if (streams == 1) builder.Emit(op::RmsNorm{from.Read(link, model.logit_scale), residual});
  };
  const auto join = [&] {
    const op::Rows embeddings = builder.Rows(model.hidden);
    builder.Emit(op::Embed{.table = embedding, .out = embeddings});
    builder.Emit(op::JoinWithPrevious{
        embeddings, builder.Vector(head.embedding_norm), hidden(),
        builder.Vector(WeightSource::Join(Axis::kRows, std::vector(norm_copies, head.hidden_norm))),
        model.norm_epsilon, joined});
  };
  const op::BatchedGemm project = {joined, std::vector(streams, builder.Matrix(head.projection)),
                                   residual};

  builder.BeginSegment("MTP input", index);
  finish_hidden(Decoder(builder, model), model.output);
  join();
  builder.Emit(op::SaveHistory{hidden()});
  builder.Emit(project);
  decoder.EmitCacheUpdate(head.layer, index);
  programs.follow = builder.Finish();

  builder.BeginSegment("MTP input", index);
  join();
  builder.Emit(project);
  decoder.EmitWholeLayer(head.layer, index);
  builder.BeginSegment("MTP output", index);
  decoder.EmitLogits(head.output, output, 0);
  finish_hidden(decoder, head.output);
  builder.Emit(op::SaveHistory{hidden()});
  builder.Emit(op::Sample{decoder.logits()});
  builder.Emit(op::AppendTokens{});
  programs.predict = builder.Finish();
  programs.state_bytes = builder.state_bytes() - programs.state_offset_bytes;
  return programs;
}

LayerSize MeasureLayer(const ModelSpec& model, const Layer& layer) {
  ProgramBuilder builder(KvType::kF16);
  Decoder(builder, model, layer).EmitWholeLayer(layer, 0);
  return {.weight_bytes = builder.TakeWeights().bytes, .state_bytes = builder.state_bytes()};
}

}  // namespace yoke
