// The general attention kernel, which gathers a list of KV entries for each row, and the indexer
// whose top-k makes it sparse. It also serves sinks, sliding windows and wide heads.
#pragma once

#include "kernels/history.h"
#include "kernels/sampling_math.h"

namespace yoke {

struct StoredVector {
  enum class Form : uint8_t { kFloats, kHalves, kCodes };

  std::byte* values = nullptr;
  uint16_t* scales = nullptr;  // Of codes: a float16 for each group.
  Form form = Form::kFloats;

  YOKE_PORTABLE StoredVector After(int64_t bytes) const {
    return {values + bytes, form == Form::kCodes ? scales + bytes / 2 : nullptr, form};
  }
};

// A paged KV cache with one entry for every `ratio` tokens (compressed KV, if that is above 1),
// kept in the page of the last of them. A page has several such tables, one after another, in the
// same layout on both back ends.
struct KvEntries {
  KvLayer kv;  // With a null `base` if none are paged.
  int width = 0;
  int ratio = 1;
  // If it has a length, only so many of the last tokens have entries, which lie here instead of in
  // pages. Each position is like a page of one token.
  History sliding_window;

  YOKE_PORTABLE bool slides() const { return sliding_window.length > 0; }
  YOKE_PORTABLE bool empty() const { return kv.base == nullptr && !slides(); }
  YOKE_PORTABLE int table_entries() const { return slides() ? 1 : PageEntries(ratio); }
  YOKE_PORTABLE int64_t table_bytes() const { return KvBytes(kv.type, table_entries(), width); }

  // Those that are complete at `position`, with any that a sliding window has left behind.
  YOKE_PORTABLE int VisibleAt(int position) const { return empty() ? 0 : (position + 1) / ratio; }

  // An entry that `row` sees, or makes.
  YOKE_PORTABLE StoredVector At(const BatchRow& row, int entry, int table) const {
    if (!slides()) return At(row.place().slot, entry, table);
    const float* token = sliding_window.At(row, row.place().position - entry);
    return InPage(reinterpret_cast<std::byte*>(const_cast<float*>(token)), 0, table);
  }

  // Not for a sliding window.
  YOKE_PORTABLE StoredVector At(int slot, int entry, int table = 0) const {
    const int last = (entry + 1) * ratio - 1;
    const int64_t page = kv.page_table[int64_t{slot} * kv.slot_stride + last / kPageTokens];
    return InPage(kv.base + page * kv.page_stride_bytes, last % kPageTokens / ratio, table);
  }

  YOKE_PORTABLE StoredVector InPage(std::byte* page, int index, int table) const {
    std::byte* first = page + table * table_bytes();
    const int64_t skipped = int64_t{index} * width;
    if (kv.type == KvType::kF16) return {first + 2 * skipped, nullptr, StoredVector::Form::kHalves};
    auto* scales = reinterpret_cast<uint16_t*>(first + int64_t{table_entries()} * width);
    return {first + skipped, scales + skipped / kKvGroupValues, StoredVector::Form::kCodes};
  }
};

// Valid until the next IndexerTopK. A row that sees no more than `count` keys has no list.
struct TopKIndices {
  const int32_t* keys = nullptr;  // [rows][count], in the back end's own order.
  int count = 0;                  // 0 if nothing is selected.
  int ratio = 1;                  // Tokens for each of the indexer's keys.
  int stride = count;             // From row to row.

  YOKE_PORTABLE const int32_t* Of(int row) const { return keys + int64_t{row} * stride; }
};

// Ops::IndexerTopK gives each row the `count` visible keys with the best scores, ties to the
// lowest. A score is the sum over heads of weight * max(query . key, 0).
struct IndexerProblem {
  Rows queries;  // The heads, side by side.
  int heads = 0;
  Rows weights;    // One for each head, or null for ones.
  KvEntries keys;  // One of kHeadDims wide.
  int count = 0;
  // If set, a row with a NaN among its scores gets one here too, since a choice would hide it.
  Rows spoiled;
  // If above 1, the choice is among blocks of so many keys, each with its best key's score. The
  // last block, which may be incomplete, is always chosen.
  int block = 1;
  // If given, a copy of such a choice, whose blocks alone have contenders: at least `count`.
  TopKIndices candidates;

  // A row that sees no more keys than this has no list.
  YOKE_PORTABLE int most_unlisted() const { return count * block; }
  TopKIndices ResultIn(const int32_t* chosen) const { return {chosen, count, keys.ratio * block}; }
};

// The keys or blocks among which one row of an IndexerProblem chooses.
class Contenders {
 public:
  YOKE_PORTABLE Contenders(const IndexerProblem& indexer, int row, int visible)
      : visible_(visible), block_(indexer.block), size_((visible + block_ - 1) / block_) {
    const TopKIndices& candidates = indexer.candidates;
    if (candidates.count == 0) return;
    block_ = candidates.ratio / indexer.keys.ratio;
    if (visible <= candidates.count * block_) {
      block_ = 1;
    } else {
      candidates_ = candidates.Of(row);
      size_ = candidates.count * block_;
    }
  }

  YOKE_PORTABLE int size() const { return size_; }

  // The RankKey of contender i, given score(key).
  template <class Score>
  YOKE_PORTABLE uint64_t Rank(int i, Score score) const {
    if (candidates_ != nullptr) {
      const int key = candidates_[i / block_] * block_ + i % block_;
      return RankKey(key < visible_ ? score(key) : -INFINITY, key);
    }
    if (block_ > 1 && i == size_ - 1) return RankKey(INFINITY, i);
    float best = score(i * block_);
    for (int j = 1; j < block_; ++j) best = fmaxf(best, score(i * block_ + j));
    return RankKey(best, i);
  }

 private:
  int visible_;
  int block_;
  int size_;
  const int32_t* candidates_ = nullptr;
};

// Ops::SparseAttention replaces each query by the result of its attention: to the uncompressed
// `window` of recent tokens, and to the visible entries, less those that lie in a complete block
// which `selection` has left out.
struct SparseAttentionProblem {
  Rows queries;
  int query_stride = 0;  // From head to head.
  // As in Attention.
  int heads = 0;
  int kv_heads = 1;
  int group_size = 1;
  int first_in_group = 0;
  float scale = 1;
  const float* sinks = nullptr;  // If set, a score for each head that has no value.
  // One of kSparseHeadDims wide. A table of keys for each KV head, and then one of values.
  KvEntries entries;
  bool keys_are_values = false;  // Must hold if there is a window.
  TopKIndices selection;         // Not with a sliding window.
  History window;

  YOKE_PORTABLE int64_t value_offset_bytes() const {
    return keys_are_values ? 0 : kv_heads * entries.table_bytes();
  }
};

// The query heads that read one KV head.
struct HeadGroup {
  int first;
  int count;

  template <typename Heads>
  YOKE_PORTABLE HeadGroup(const Heads& attention, int kv_head) {
    const int begin = kv_head * attention.group_size - attention.first_in_group;
    const int end = begin + attention.group_size;
    first = begin > 0 ? begin : 0;
    count = (end < attention.heads ? end : attention.heads) - first;
  }
};

// The keys that one row attends to: its window, then the chosen blocks, then the entries after the
// last complete block.
class KeyList {
 public:
  YOKE_PORTABLE KeyList(const SparseAttentionProblem& attention, const BatchRow& row)
      : attention_(attention), row_(row) {
    const int tokens = row.place().position + 1;
    const TopKIndices& selection = attention.selection;
    window_ = tokens < attention.window.length ? tokens : attention.window.length;
    const int blocks = tokens / selection.ratio;
    if (selection.count > 0 && blocks > selection.count) {
      block_entries_ = selection.ratio / attention.entries.ratio;
      chosen_ = selection.count * block_entries_;
      left_out_ = blocks * block_entries_ - chosen_;
    }
    const int sliding_window = attention.entries.sliding_window.length;
    if (sliding_window > 0 && tokens > sliding_window) left_out_ = tokens - sliding_window;
    size_ = window_ + attention.entries.VisibleAt(tokens - 1) - left_out_;
  }

  YOKE_PORTABLE int size() const { return size_; }
  YOKE_PORTABLE bool is_selected() const { return chosen_ > 0; }

  YOKE_PORTABLE StoredVector At(int index, int kv_head) const {
    if (index < window_) {
      return {reinterpret_cast<std::byte*>(const_cast<float*>(attention_.window.At(row_, index)))};
    }
    index -= window_;
    int entry = index + left_out_;
    if (index < chosen_) {
      const int block = attention_.selection.Of(row_.index)[index / block_entries_];
      entry = block * block_entries_ + index % block_entries_;
    }
    return attention_.entries.At(row_, entry, kv_head);
  }

 private:
  const SparseAttentionProblem& attention_;
  BatchRow row_;
  int window_ = 0;
  int block_entries_ = 1;
  int chosen_ = 0;
  int left_out_ = 0;
  int size_ = 0;
};

}  // namespace yoke
