// The prefix cache: hands out KV pages, and keeps what sequences have computed for later ones.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "coordinator/prefix_cache/checkpoint_pool.h"
#include "coordinator/prefix_cache/disk/write_behind.h"
#include "coordinator/prefix_cache/prefix_tree.h"
#include "proto/step.pb.h"

namespace yoke {

// One sequence's KV pages in VRAM.
class PageTable {
 public:
  int size() const { return static_cast<int>(pages_.size()); }
  std::span<const int> pages() const { return pages_; }
  // Of the last full page that has been published, or else of the root.
  ContentHash last_hash() const { return path_.back()->hash; }

 private:
  friend class PrefixCache;
  std::vector<int> pages_;
  std::vector<PrefixNode*> path_;  // The root, and then the nodes of the full pages.
  PrefixNode* tail_ = nullptr;     // Of the page that the sequence is still filling.
  int granted_ = 0;                // The first pages, which the ranks know.
  ImageHashes images_;
};

// Full pages are shared by all sequences that start with their tokens, and a page that matches only
// in part is copied. A page without references stays in VRAM until its room is needed. Then it is
// swapped out to RAM, and evicted when that room is needed too: the least recently used first, and
// so a child before its parent. A model with recurrent state can resume only at a checkpoint.
//
// The ranks run steps in order, so every call takes effect at once, even with steps in flight.
class PrefixCache {
 public:
  struct Capacity {
    int vram_pages = 0;
    int ram_pages = 0;
    bool has_state = false;
    int checkpoints = 0;
  };

  struct Match {
    int rows = 0;          // That Acquire would reuse now.
    int shared_pages = 0;  // Of those, the pages that others use, and that so take no more room.
    int kv_rows = 0;       // That have KV, with or without a checkpoint.
  };

  // The copies and grants that calls need are added to `next_step`, which the caller sends.
  // With a `disk`, full pages and checkpoints are also written there.
  PrefixCache(const Capacity& capacity, internal::Step& next_step, DiskCache* disk);

  // VRAM pages that are free, or could be made so.
  int available_pages() const { return static_cast<int>(vram_.free.size() + vram_.idle.size()); }

  Match Find(SaltedPrefix prefix) const;

  // These two need as many pages available as `table` gains.

  // Fills an empty table, and the slot's state, with the rows that Find reports.
  void Acquire(SaltedPrefix prefix, int slot, PageTable& table);
  // Grows `table` to `rows`, and grants `slot` whatever has changed.
  void Extend(int rows, int slot, PageTable& table);

  // Offers the table's pages to later steps. `computed` are the tokens whose rows have been sent.
  void Publish(TokenSpan computed, PageTable& table);
  // Empties `table`. What it has published stays in the cache.
  void Release(PageTable& table);

  // Copies the slot's state to RAM, if there is room, for one of the next two calls.
  std::optional<int> SaveState(int slot);
  // Makes it the checkpoint after `tokens`, which `table` has published.
  void AddCheckpoint(int saved, TokenSpan tokens, const PageTable& table, bool opens_turn);
  void DiscardState(int saved) { checkpoints_.Free(saved); }

  // Swaps one page out if VRAM has more than `most_idle` idle ones, and if that evicts nothing.
  void Thin(int most_idle);
  // Tells the ranks of the pages that have become free. No row of the next step may use one.
  void ReportFreedPages();

  // Null without a disk.
  WriteBehind* write_behind() const { return write_behind_.get(); }

 private:
  struct PagePool {
    std::vector<int> free;
    std::list<PrefixNode*> idle;  // Without references, the least recently used first.
  };

  PagePool& PoolOf(const PrefixNode& page) {
    return page.location.place == Place::kVram ? vram_ : ram_;
  }
  PrefixTree::Path ResumablePath(SaltedPrefix prefix) const;
  bool HasRoomToCopy(const PrefixTree::Path& path) const;
  PrefixNode& InsertPage(const PageTable& table, TokenSpan tokens, int page);
  void Reference(PrefixNode& page);
  void Unreference(PrefixNode& page);
  void MoveToVram(PrefixNode& referenced, int page);
  void Evict(PrefixNode& leaf);
  void FreePage(int page);
  int SwapOutOldest();
  int AllocatePage();

  const bool has_state_;
  internal::Step& next_step_;
  PrefixTree tree_;
  PagePool vram_, ram_;
  std::set<int> newly_free_;
  CheckpointPool checkpoints_;
  const std::unique_ptr<WriteBehind> write_behind_;
};

}  // namespace yoke
