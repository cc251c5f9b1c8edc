#include "worker/staggering.h"

#include <algorithm>
#include <vector>

#include "worker/replay_keys.h"
#include "worker/tiers/tiers.h"

namespace yoke {
namespace {

constexpr int kLayerBlocks = 2;

Pass HalfOf(const Pass& whole, int half, Relay& relay) {
  const int rows = whole.batch.rows / 2;
  const int first = half * rows;
  return {.backend = whole.backend,
          .relay = relay,
          .batch = {.rows = rows,
                    .places = whole.batch.places + first,
                    .window_marks = whole.batch.window_marks + first},
          .tokens = whole.tokens,
          .kv = whole.kv,
          .state = whole.state,
          .residual = {RowOf(whole.residual, first), whole.residual.width},
          .working = whole.working.For(first, rows),
          .looked_up = {RowOf(whole.looked_up, first), whole.looked_up.width},
          .tiers = whole.tiers,
          .images = whole.images};
}

void UseQueue(const Pass& pass, int queue) {
  pass.backend.UseQueue(queue);
  pass.tiers->UseQueue(queue);
}

}  // namespace

std::optional<Staggering> Staggering::For(const Flow& flow, int rank) {
  const std::span<const Block> blocks = std::span(flow.blocks).subspan(1);
  const auto is_shared = [](const Block& block) { return block.holders.size() > 1; };
  if (std::ranges::any_of(blocks, is_shared)) return std::nullopt;
  const auto is_own = [&](const Block& block) { return block.holders.front() == rank; };
  const auto first = std::ranges::find_if(blocks, is_own);
  const auto end = std::find_if_not(first, blocks.end(), is_own);
  const Interval own = {static_cast<int>(first - blocks.begin()),
                        static_cast<int>(end - blocks.begin())};
  if (own.empty() || std::any_of(end, blocks.end(), is_own) || own.begin % kLayerBlocks != 0 ||
      own.end % kLayerBlocks != 0) {
    return std::nullopt;
  }
  return Staggering({own.begin / kLayerBlocks, own.end / kLayerBlocks}, rank);
}

Staggering::Staggering(Interval layers, int rank)
    : layers_(layers),
      rank_(rank),
      alone_{.blocks =
                 std::vector(size_t{kLayerBlocks} * layers.size(), Block{.holders = {rank}})} {}

void Staggering::Prepare(const Model& model, const Pass& pass) const {
  // Kernels load on first use, which must not fall within a capture.
  pass.tiers->BeginStaggeredWindow(pass.batch.rows);
  RunHalves(model, pass);
  pass.tiers->BeginStaggeredWindow(pass.batch.rows);
  ReplayHalves(model, pass);
}

void Staggering::Run(const Model& model, const Pass& pass) const {
  for (int block = 0; block < kLayerBlocks * layers_.begin; ++block) pass.relay.EndBlock();
  ReplayHalves(model, pass);
  while (!pass.relay.has_ended()) pass.relay.EndBlock();
}

void Staggering::ReplayHalves(const Model& model, const Pass& pass) const {
  pass.backend.Replay(StaggeredKey(pass.batch.rows), [&] { RunHalves(model, pass); });
}

void Staggering::RunHalves(const Model& model, const Pass& pass) const {
  const int rows = pass.batch.rows / 2;
  Relay first_relay({.backend = pass.backend, .rank = rank_}, alone_, rows, pass.residual);
  Relay second_relay({.backend = pass.backend, .rank = rank_}, alone_, rows,
                     {RowOf(pass.residual, rows), pass.residual.width});
  const Pass first = HalfOf(pass, 0, first_relay);
  const Pass second = HalfOf(pass, 1, second_relay);
  for (int layer = layers_.begin; layer < layers_.end; ++layer) {
    UseQueue(pass, 0);
    model.RunMixer(first, layer);
    pass.backend.HoldOtherQueue();
    model.RunFeedForward(first, layer);
    UseQueue(pass, 1);
    model.RunMixer(second, layer);
    model.RunFeedForward(second, layer);
  }
  pass.backend.HoldOtherQueue();
  UseQueue(pass, 0);
}

}  // namespace yoke
