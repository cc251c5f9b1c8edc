// Paged attention with split-KV.
//
// A context is cut into splits by its number of pages alone, and their results are merged in order.
// So a row gets the same bits whether threads share its splits or one thread takes them in turn.
#include <cmath>
#include <cstring>

#include "kernels/cpu/attention/kv_page.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/sparse_attention.h"

namespace yoke::cpu {
namespace {

constexpr int kStretchRows = 16;
static_assert(kPageTokens % kStretchRows == 0);
static_assert(std::ranges::max(kHeadDims) <= kMaxHeadDim);

// Consecutive rows of one sequence that lie in one page, and so share all their splits.
struct Stretch {
  int32_t first_row;
  int32_t rows;
};

static_assert(sizeof(Stretch) <= kEntryBytes);

// Some queries of a stretch that read one KV head, numbered by row and then by head.
struct QueryBlock {
  alignas(64) float query[kMaxPageQueries][kMaxHeadDim];
  int rows[kMaxPageQueries];
  int heads[kMaxPageQueries];
  int count;
  int kv_head;
};

int PagesOf(RowPlace place) { return place.position / kPageTokens + 1; }
int SplitPages(RowPlace place) { return std::max(2, DivideUp(PagesOf(place), kMaxSplits)); }
int SplitsOf(RowPlace place) { return DivideUp(PagesOf(place), SplitPages(place)); }

void Merge(const Partial& part, int width, Partial& whole) {
  const float max_score = std::max(whole.max_score, part.max_score);
  const float old_factor = std::exp(whole.max_score - max_score);
  const float new_factor = std::exp(part.max_score - max_score);
  for (int i = 0; i < width; ++i) {
    whole.values[i] = whole.values[i] * old_factor + part.values[i] * new_factor;
  }
  whole.total = whole.total * old_factor + part.total * new_factor;
  whole.max_score = max_score;
}

// One call of FusedAttention.
class Attender {
 public:
  Attender(const Workspace& work, const Batch& batch, Rows qkv, const Attention& attention,
           const KvLayer& kv, Rows out)
      : work_(work), batch_(batch), qkv_(qkv), a_(attention), kv_(kv), out_(out) {}

  void Run() const {
    const std::span<const Stretch> stretches = ListStretches();
    const int tasks = static_cast<int>(stretches.size()) * a_.kv_heads;
    work_.pool->Run(tasks, [&](int task, int /*thread*/) {
      const Stretch& stretch = stretches[task % stretches.size()];
      for (int i = 0; i < stretch.rows; ++i) {
        PrepareRow(stretch.first_row + i, static_cast<int>(task / stretches.size()));
      }
    });
    if (batch_.rows <= kMaxSplitRows) return AttendBySplits(stretches);
    work_.pool->Run(tasks, [&](int task, int /*thread*/) {
      AttendWhole(stretches[task % stretches.size()], static_cast<int>(task / stretches.size()));
    });
  }

 private:
  // Also zeroes the results of padding rows, which belong to no stretch.
  std::span<const Stretch> ListStretches() const {
    auto* stretches = work_.At<Stretch>(work_.layout.stretches);
    size_t count = 0;
    for (int row = 0; row < batch_.rows; ++row) {
      const RowPlace place = batch_.places[row];
      if (place.slot < 0) {
        std::fill_n(RowOf(out_, row), out_.width, 0.0F);
      } else if (row > 0 && batch_.places[row - 1].slot == place.slot &&
                 batch_.places[row - 1].position + 1 == place.position &&
                 place.position % kStretchRows != 0) {
        ++stretches[count - 1].rows;
      } else {
        stretches[count++] = {row, 1};
      }
    }
    return {stretches, count};
  }

  float* HeadOf(Rows rows, int row, int head) const {
    return RowOf(rows, row) + int64_t{head} * a_.head_dim;
  }

  KvPage PageOf(int slot, int page, int kv_head) const {
    return {kv_, a_.head_dim, slot, page, kv_head};
  }

  void NormAndRotate(float* head, const float* norm, const float* cosines,
                     const float* sines) const {
    if (norm != nullptr) work_.kernels.rms_norm(head, norm, a_.epsilon, a_.head_dim, head);
    const int pairs = a_.head_dim / 2;
    const ptrdiff_t step = a_.pairs == RopePairs::kAdjacent ? 2 : 1;
    float* partner = head + (a_.pairs == RopePairs::kAdjacent ? 1 : pairs);
    for (int i = 0; i < pairs; ++i) {
      const float x = head[i * step];
      const float y = partner[i * step];
      head[i * step] = x * cosines[i] - y * sines[i];
      partner[i * step] = x * sines[i] + y * cosines[i];
    }
  }

  // Finishes one KV head's queries in place, and stores its key and value.
  void PrepareRow(int row, int kv_head) const {
    const RowPlace place = batch_.places[row];
    float cosines[kMaxHeadDim / 2];
    float sines[kMaxHeadDim / 2];
    for (int i = 0; i < a_.head_dim / 2; ++i) {
      sincosf(static_cast<float>(place.position) * a_.frequencies[i], &sines[i], &cosines[i]);
    }
    const HeadGroup heads(a_, kv_head);
    for (int i = 0; i < heads.count; ++i) {
      NormAndRotate(HeadOf(qkv_, row, heads.first + i), a_.query_norm, cosines, sines);
    }
    float* key = HeadOf(qkv_, row, a_.heads + kv_head);
    NormAndRotate(key, a_.key_norm, cosines, sines);

    PageOf(place.slot, place.position / kPageTokens, kv_head)
        .Store(work_.kernels, place.position % kPageTokens, key,
               HeadOf(qkv_, row, a_.heads + a_.kv_heads + kv_head));
  }

  template <class Visit>
  void ForEachBlock(const Stretch& stretch, int kv_head, const Visit& visit) const {
    const HeadGroup heads(a_, kv_head);
    const int queries = stretch.rows * heads.count;
    QueryBlock block;
    block.kv_head = kv_head;
    for (int first = 0; first < queries; first += kMaxPageQueries) {
      block.count = std::min(kMaxPageQueries, queries - first);
      for (int i = 0; i < block.count; ++i) {
        block.rows[i] = stretch.first_row + (first + i) / heads.count;
        block.heads[i] = heads.first + (first + i) % heads.count;
        const float* query = HeadOf(qkv_, block.rows[i], block.heads[i]);
        for (int j = 0; j < a_.head_dim; ++j) block.query[i][j] = query[j] * a_.scale;
      }
      visit(block);
    }
  }

  void AttendSplit(const QueryBlock& block, int split, Partial* partials) const {
    const RowPlace place = batch_.places[block.rows[0]];
    std::fill_n(partials, block.count, Partial{.max_score = -INFINITY});
    const int last_page = PagesOf(place) - 1;
    const int first_page = split * SplitPages(place);
    for (int page = first_page; page < first_page + SplitPages(place) && page <= last_page;
         ++page) {
      int visible[kMaxPageQueries];
      for (int i = 0; i < block.count; ++i) {
        const int position = batch_.places[block.rows[i]].position;
        visible[i] = std::min(kPageTokens, position + 1 - page * kPageTokens);
      }
      KvPage::Halves room;
      const uint16_t* keys = PageOf(place.slot, page, block.kv_head).Read(work_.kernels, room);
      work_.kernels.visit_page(
          {.keys = keys,
           .values = keys + int64_t{kPageTokens} * a_.head_dim,
           .next_keys = PageOf(place.slot, std::min(page + 1, last_page), block.kv_head).data(),
           .head_dim = a_.head_dim,
           .queries = block.count,
           .query = block.query,
           .visible = visible,
           .partials = partials});
    }
  }

  void Finish(const Partial& whole, int row, int head) const {
    float* out = HeadOf(out_, row, head);
    const float factor = 1 / whole.total;
    for (int i = 0; i < a_.head_dim; ++i) out[i] = whole.values[i] * factor;
  }

  void AttendWhole(const Stretch& stretch, int kv_head) const {
    ForEachBlock(stretch, kv_head, [&](const QueryBlock& block) {
      Partial wholes[kMaxPageQueries];
      Partial parts[kMaxPageQueries];
      AttendSplit(block, 0, wholes);
      for (int split = 1; split < SplitsOf(batch_.places[stretch.first_row]); ++split) {
        AttendSplit(block, split, parts);
        for (int i = 0; i < block.count; ++i) Merge(parts[i], a_.head_dim, wholes[i]);
      }
      for (int i = 0; i < block.count; ++i) Finish(wholes[i], block.rows[i], block.heads[i]);
    });
  }

  Partial* SplitResults(int row, int head) const {
    return work_.At<Partial>(work_.layout.partials) + (int64_t{row} * a_.heads + head) * kMaxSplits;
  }

  // With few rows, only the splits give every thread something to do.
  void AttendBySplits(std::span<const Stretch> stretches) const {
    int splits = 0;
    for (const Stretch& stretch : stretches) {
      splits = std::max(splits, SplitsOf(batch_.places[stretch.first_row]));
    }
    const int stretch_count = static_cast<int>(stretches.size());
    work_.pool->Run(stretch_count * a_.kv_heads * splits, [&](int task, int /*thread*/) {
      const int split = task % splits;
      const Stretch& stretch = stretches[task / splits % stretch_count];
      if (split >= SplitsOf(batch_.places[stretch.first_row])) return;
      ForEachBlock(stretch, task / splits / stretch_count, [&](const QueryBlock& block) {
        Partial parts[kMaxPageQueries];
        AttendSplit(block, split, parts);
        for (int i = 0; i < block.count; ++i) {
          SplitResults(block.rows[i], block.heads[i])[split] = parts[i];
        }
      });
    });
    work_.ForEachRow(batch_.rows * a_.heads, [&](int query) {
      const int row = query / a_.heads;
      if (batch_.places[row].slot < 0) return;
      Partial* parts = SplitResults(row, query % a_.heads);
      for (int split = 1; split < SplitsOf(batch_.places[row]); ++split) {
        Merge(parts[split], a_.head_dim, parts[0]);
      }
      Finish(parts[0], row, query % a_.heads);
    });
  }

  const Workspace& work_;
  const Batch& batch_;
  Rows qkv_;
  const Attention& a_;
  const KvLayer& kv_;
  Rows out_;
};

}  // namespace

Operand CpuOps::FusedAttention(const Batch& batch, Rows qkv, const Attention& attention,
                               const KvLayer& kv) {
  const OpLimits& limits = work_.limits;
  YOKE_CHECK(batch.rows <= limits.rows && attention.heads <= limits.heads &&
             attention.head_dim <= limits.head_dim);
  const Rows out = {work_.At<float>(work_.layout.attended), attention.heads * attention.head_dim};
  Attender(work_, batch, qkv, attention, kv, out).Run();
  return {out.data, out.width};
}

}  // namespace yoke::cpu
