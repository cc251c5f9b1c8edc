// Emits a rank's programs for a model: its blocks, and the collectives between them.
#pragma once

#include "common/model/flow.h"

namespace yoke {

// From rows of the residual to tokens, in three segments: the rank's columns of the logits,
// sampling, and handing the tokens to the ranks that need them. A step may leave out the last.
Program EmitHead(ProgramBuilder& builder, const ModelSpec& model, const v1::Plan& plan, int rank,
                 const Flow& flow);
inline constexpr size_t kSamplingSegment = 1;

struct ForwardOptions {
  bool is_shared_path = false;  // Then the flow must be SharedFlowOf's.
  bool inserts_images = false;
};

// From tokens to the last layer's residual, with a segment for each of the flow's blocks. Emit the
// head first, so that an embedding which serves as the head is stored once.
Program EmitForward(ProgramBuilder& builder, const ModelSpec& model, const v1::Plan& plan, int rank,
                    const Flow& flow, ForwardOptions options);

// The MTP head, whole, for the rank that samples. It keeps a KV cache and state of its own.
struct DraftPrograms {
  Program follow;   // Takes in rows that the model has just run, and spoils their residual.
  Program predict;  // Runs a row that the model has not, and samples a draft token.
  // The part of a sequence's state that both advance.
  int64_t state_offset_bytes = 0;
  int64_t state_bytes = 0;
  // Whether checkpoints and rollbacks restore it, with the model's recurrent state. If the model
  // has none, it is a ring buffer of hidden states that reaches back over all unverified rows.
  bool is_checkpointed = false;
};

DraftPrograms EmitDraftHead(ProgramBuilder& builder, const ModelSpec& model, const Flow& flow,
                            bool on_gpu);

// What a layer takes when one rank has all of it.
struct LayerSize {
  int64_t weight_bytes = 0;
  int64_t state_bytes = 0;
};

LayerSize MeasureLayer(const ModelSpec& model, const Layer& layer);

}  // namespace yoke
