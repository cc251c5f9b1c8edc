#include "worker/exchange_overlap.h"

#include <algorithm>
#include <array>
#include <vector>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

// A prefill chunk has at least two rows, and no checkpoint after its last.
bool CanCutAt(const Batch& batch, int row) {
  const auto leaves_one_row = [row](const PrefillChunk& chunk) {
    return row == chunk.first_row + 1 || row == chunk.first_row + chunk.rows - 1;
  };
  return std::ranges::none_of(batch.prefills, leaves_one_row) &&
         std::ranges::count(batch.checkpoints, row - 1, &StateCheckpoint::row) == 0;
}

// Some of a pass's rows, as a pass of their own.
class MicroBatch {
 public:
  MicroBatch(const Pass& whole, Interval rows) : pass_(whole) {
    const Batch& batch = whole.batch;
    for (const PrefillChunk& chunk : batch.prefills) {
      const int begin = std::max(chunk.first_row, rows.begin);
      const int end = std::min(chunk.first_row + chunk.rows, rows.end);
      const RowPlace first = {chunk.first.slot, chunk.first.position + begin - chunk.first_row};
      if (begin < end) prefills_.push_back({begin - rows.begin, end - begin, first});
    }
    for (const auto [row, slot] : batch.checkpoints) {
      if (rows.begin <= row && row < rows.end) checkpoints_.push_back({row - rows.begin, slot});
    }
    pass_.batch = {rows.size(), std::max(batch.decode_rows - rows.begin, 0),
                   batch.places + rows.begin, prefills_, checkpoints_};
    pass_.activations = whole.activations.From(rows.begin);
  }
  MicroBatch(const MicroBatch&) = delete;
  MicroBatch& operator=(const MicroBatch&) = delete;

  const Pass& pass() const { return pass_; }

 private:
  std::vector<PrefillChunk> prefills_;
  std::vector<StateCheckpoint> checkpoints_;
  Pass pass_;
};

}  // namespace

void RunWithOverlappedExchanges(const Program& forward, const Pass& pass) {
  constexpr int kTileRows = 128;
  constexpr int kCompute = 0;
  constexpr int kExchange = 1;
  int cut = RoundUp(std::max(pass.batch.rows / 2, pass.batch.decode_rows), kTileRows);
  while (!CanCutAt(pass.batch, cut)) ++cut;
  if (cut >= pass.batch.rows) return RunOps(forward.ops, pass);
  const std::array halves = {MicroBatch(pass, {0, cut}), MicroBatch(pass, {cut, pass.batch.rows})};

  Backend& backend = pass.context.backend;
  // Taking turns at a collective that is skipped would leave the one before with little to hide it.
  const bool skips = !pass.context.collectives->joins_unlike_devices();
  const auto is_collective = [skips](const Op& op) {
    const auto* collective = std::get_if<op::Collective>(&op);
    return collective != nullptr && !(skips && collective->is_for_unlike_devices);
  };
  RunOps(forward.OpsOf(0), pass);  // Images are inserted by their rows in the whole batch.
  for (auto ops = forward.OpsOf(1, forward.segments.size()); !ops.empty();) {
    const std::span<const Op> kernels(ops.begin(), std::ranges::find_if(ops, is_collective));
    ops = ops.subspan(kernels.size());
    const std::span<const Op> collective = ops.first(ops.empty() ? 0 : 1);
    ops = ops.subspan(collective.size());
    for (const MicroBatch& half : halves) {
      RunOps(kernels, half.pass());
      backend.SignalOtherStream();
      backend.UseStream(kExchange);
      backend.SignalOtherStream();  // The other half goes on once its own exchange is done.
      RunOps(collective, half.pass());
      backend.UseStream(kCompute);
    }
  }
  backend.UseStream(kExchange);
  backend.SignalOtherStream();
  backend.UseStream(kCompute);
}

}  // namespace yoke
