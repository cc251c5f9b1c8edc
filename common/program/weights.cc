#include "common/program/weights.h"

#include <utility>

#include "common/base/arithmetic.h"

namespace yoke {
namespace {

WeightSource Join(std::vector<TensorView> views, int TensorView::* size) {
  std::erase_if(views, [](const TensorView& view) { return view.empty(); });
  if (views.empty()) return TensorView();
  WeightSource joined = views.front();
  if (views.size() == 1) return joined;
  joined.whole.*size = 0;
  for (const TensorView& view : views) joined.whole.*size += view.*size;
  joined.pieces = std::move(views);
  return joined;
}

WeightSource Gather(const TensorView& view, std::span<const Interval> ranges,
                    TensorView (TensorView::*cut)(Interval) const, int TensorView::* size) {
  std::vector<TensorView> pieces;
  for (const Interval range : ranges) pieces.push_back((view.*cut)(range));
  WeightSource joined = Join(std::move(pieces), size);
  return joined.whole.*size == view.*size ? view : joined;
}

}  // namespace

WeightSource WeightSource::Rows(const TensorView& view, std::span<const Interval> ranges) {
  return Gather(view, ranges, &TensorView::CutRows, &TensorView::rows);
}

WeightSource WeightSource::Columns(const TensorView& view, std::span<const Interval> ranges) {
  return Gather(view, ranges, &TensorView::CutColumns, &TensorView::columns);
}

WeightSource WeightSource::JoinRows(std::vector<TensorView> views) {
  return Join(std::move(views), &TensorView::rows);
}

WeightSource WeightSource::JoinColumns(std::vector<TensorView> views) {
  return Join(std::move(views), &TensorView::columns);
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
