#include "worker/dual_batch_overlap.h"

#include <algorithm>

#include "worker/graph_keys.h"
#include "worker/offload/expert_offload.h"

namespace yoke {
namespace {

constexpr int kLayerBlocks = 2;

Pass HalfOf(Pass pass, int half) {
  const int rows = pass.batch.rows / 2;
  const int first = half * rows;
  pass.batch = {.rows = rows,
                .places = pass.batch.places + first,
                .verify_checkpoints = pass.batch.verify_checkpoints + first};
  pass.activations = pass.activations.From(first);
  return pass;
}

void UseStream(const Pass& pass, int stream) {
  pass.context.backend.UseStream(stream);
  pass.offload->UseStream(stream);
}

// A pipeline stage ends with sends, which take both halves at once.
std::span<const Op> WithoutSend(std::span<const Op> ops) {
  while (std::holds_alternative<op::Collective>(ops.back())) ops = ops.first(ops.size() - 1);
  return ops;
}

}  // namespace

std::optional<DualBatchOverlap> DualBatchOverlap::For(const Flow& flow, int rank) {
  const std::span<const Block> blocks = std::span(flow.blocks).subspan(1);  // Less the embedding.
  const auto is_sharded = [](const Block& block) { return block.owners.size() > 1; };
  if (std::ranges::any_of(blocks, is_sharded)) return std::nullopt;
  const auto is_own = [&](const Block& block) { return block.IsOwnedBy(rank); };
  const auto first = std::ranges::find_if(blocks, is_own);
  const auto end = std::find_if_not(first, blocks.end(), is_own);
  const Interval own = {static_cast<int>(first - blocks.begin()),
                        static_cast<int>(end - blocks.begin())};
  if (own.empty() || std::any_of(end, blocks.end(), is_own) || own.begin % kLayerBlocks != 0 ||
      own.end % kLayerBlocks != 0) {
    return std::nullopt;
  }
  return DualBatchOverlap(own + 1);
}

void DualBatchOverlap::Prepare(const Program& forward, const Pass& pass) const {
  // Kernels load on first use, which must not fall within a capture.
  pass.offload->BeginOverlappedBatch(pass.batch.rows);
  RunHalves(forward, pass);
  pass.offload->BeginOverlappedBatch(pass.batch.rows);
  LaunchHalves(forward, pass);
}

void DualBatchOverlap::Run(const Program& forward, const Pass& pass) const {
  RunOps(forward.OpsOf(0, segments_.begin), pass);
  LaunchHalves(forward, pass);
  const size_t done = WithoutSend(forward.OpsOf(0, segments_.end)).size();
  RunOps(std::span(forward.ops).subspan(done), pass);
}

void DualBatchOverlap::LaunchHalves(const Program& forward, const Pass& pass) const {
  pass.context.backend.LaunchGraph(OverlapKey(pass.batch.rows), [&] { RunHalves(forward, pass); });
}

void DualBatchOverlap::RunHalves(const Program& forward, const Pass& pass) const {
  const Pass first = HalfOf(pass, 0);
  const Pass second = HalfOf(pass, 1);
  for (int mixer = segments_.begin; mixer < segments_.end; mixer += kLayerBlocks) {
    UseStream(pass, 0);
    RunOps(forward.OpsOf(mixer), first);
    pass.context.backend.SignalOtherStream();
    RunOps(WithoutSend(forward.OpsOf(mixer + 1)), first);
    UseStream(pass, 1);
    RunOps(WithoutSend(forward.OpsOf(mixer, mixer + kLayerBlocks)), second);
  }
  pass.context.backend.SignalOtherStream();
  UseStream(pass, 0);
}

}  // namespace yoke
