#include "common/program/weights.h"

#include <utility>

#include "common/base/arithmetic.h"
#include "common/base/status.h"

namespace yoke {

WeightSource WeightSource::Join(Axis axis, std::vector<TensorView> views) {
  std::erase_if(views, [](const TensorView& view) { return view.empty(); });
  WeightSource joined = views.empty() ? TensorView() : views.front();
  if (views.size() <= 1) return joined;
  const auto size = axis == Axis::kRows ? &TensorView::rows : &TensorView::columns;
  for (const TensorView& view : std::span(views).subspan(1)) {
    YOKE_CHECK(view.type == joined.whole.type && view.scale == joined.whole.scale);
    joined.whole.*size += view.*size;
  }
  joined.pieces = std::move(views);
  return joined;
}

WeightSource WeightSource::Gather(Axis axis, const TensorView& view,
                                  std::span<const Interval> ranges) {
  std::vector<TensorView> pieces;
  for (size_t i = 0; i < ranges.size();) {
    Interval run = ranges[i];  // Adjacent ranges load as one piece.
    while (++i < ranges.size() && ranges[i].begin == run.end) run.end = ranges[i].end;
    pieces.push_back(axis == Axis::kRows ? view.CutRows(run) : view.CutColumns(run));
  }
  return Join(axis, std::move(pieces));
}

WeightSource WeightSource::Padded(const TensorView& view) {
  WeightSource padded = view;
  padded.whole.columns = RoundUp(view.columns, kGroupWeights);
  if (padded.whole.columns != view.columns) padded.pieces = {view};
  return padded;
}

int64_t WeightsLayout::ExpertBytes() const {
  int64_t sum = 0;
  for (const ExpertShard& shard : experts) sum += shard.slot.bytes * shard.held.size();
  return sum;
}

}  // namespace yoke
