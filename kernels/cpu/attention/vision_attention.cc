// The vision encoder's attention. The patches' pages have the layout that PageVisit reads.
#include <cmath>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/images.h"

namespace yoke::cpu {
namespace {

static_assert(kPatchHeadDim == kMaxHeadDim && kPageTokens % kMaxPageQueries == 0);

// The patches from `first` on lie in one page. Their results go to the first rows of `out`.
void AttendHead(const Kernels& kernels, const PatchHeads& heads, int head, int first, int count,
                Rows out) {
  alignas(64) float queries[kMaxPageQueries][kMaxHeadDim];
  Partial partials[kMaxPageQueries];
  int visible[kMaxPageQueries];
  kernels.from_halves(&heads.At(PatchHeads::kQueries, head, first, 0), count * kPatchHeadDim,
                      queries[0]);
  const float scale = 1 / std::sqrt(static_cast<float>(heads.width));
  for (int i = 0; i < count; ++i) {
    for (float& value : queries[i]) value *= scale;
    partials[i] = {.values = {}, .max_score = -INFINITY, .total = 0};
  }
  for (int page = 0; page < heads.pages(); ++page) {
    std::fill_n(visible, count, std::min(kPageTokens, heads.patches - page * kPageTokens));
    kernels.visit_page(
        {.keys = heads.Page(PatchHeads::kKeys, head, page),
         .values = heads.Page(PatchHeads::kValues, head, page),
         .next_keys = heads.Page(PatchHeads::kKeys, head, (page + 1) % heads.pages()),
         .head_dim = kPatchHeadDim,
         .queries = count,
         .query = queries,
         .visible = visible,
         .partials = partials});
  }
  for (int i = 0; i < count; ++i) {
    float* result = RowOf(out, i) + int64_t{head} * heads.width;
    for (int j = 0; j < heads.width; ++j) result[j] = partials[i].values[j] / partials[i].total;
  }
}

}  // namespace

Operand CpuOps::AttendPatches(const PatchHeads& heads, int first, int rows) {
  const Operand out = NewOperand(heads.count * heads.width);
  const int blocks = DivideUp(rows, kMaxPageQueries);
  work_.pool->Run(heads.count * blocks, [&](int task, int /*thread*/) {
    const int row = task % blocks * kMaxPageQueries;
    AttendHead(work_.kernels, heads, task / blocks, first + row,
               std::min(kMaxPageQueries, rows - row), {RowOf(RowsOf(out), row), out.width});
  });
  return out;
}

}  // namespace yoke::cpu
