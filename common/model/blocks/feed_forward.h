// The feed-forward block: a dense SwiGLU, or a mixture of experts (MoE).
#pragma once

#include "common/model/layer_reader.h"

namespace yoke {

FeedForward DenseFfn(const LayerReader& layer, const SwiGluForm& activation = {});

enum class SharedExpert : uint8_t {
  kNone,
  kPlain,  // As wide as `expert_shared_count` routed ones.
  kGated,  // Of a width of its own, and scaled by a sigmoid of the input.
};

enum class ExpertChoice : uint8_t {
  kByScore,
  kByBiasedScore,  // The bias balances the load, and does not enter the weights.
  kByToken,        // From a hash table.
};

struct MoeOptions {
  RouterScore score = RouterScore::kSoftmax;
  ExpertChoice choice = ExpertChoice::kByScore;  // Must be this one with kSoftmax.
  bool is_group_limited = false;                 // If the file has groups. Not with kSoftmax.
  double routed_scale = 1;
  bool has_biases = false;  // The router and all of an expert's matrices.
  SwiGluForm activation;
  SharedExpert shared = SharedExpert::kNone;
  const char* width_key = "expert_feed_forward_length";
};

FeedForward Moe(const LayerReader& layer, const MoeOptions& options = {});

// As in DeepSeek-V3: a dense block in the leading layers, and in the rest a shared expert beside
// routed ones, which are chosen by sigmoid scores with a load-balancing bias, within groups.
FeedForward DeepSeekMoe(const LayerReader& layer);

// With the limits on its SwiGLUs that the file lists by layer. A dense block has the shared
// expert's.
FeedForward Clamped(const LayerReader& layer, FeedForward ffn);

// A rank's part of the block in one pass.
struct FfnShard {
  Interval dense_columns;
  Interval experts, expert_columns;
  // On the shared prompt path, the rank computes these whole experts instead.
  Interval shared_path_experts;
  bool is_shared_path = false;
  bool is_offloaded = false;        // The experts lie in tiers.
  const Layer* forecast = nullptr;  // A later layer whose routing the host wants to foresee.
};

// `input` may be the rows of `out`. A second part of the output goes to `out.rows.Next()`.
void EmitFeedForward(ProgramBuilder& builder, const FeedForward& ffn, const FfnShard& shard,
                     const op::Normed& input, const op::Sum& out);

}  // namespace yoke
