// Reads a prefix from disk into the pages and the slot of a sequence that has just been admitted.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "coordinator/prefix_cache/disk/disk_cache.h"
#include "coordinator/prefix_cache/prefix_tree.h"
#include "proto/step.pb.h"

namespace yoke {

// Files are read ahead in parallel, and imported in order. A checkpoint comes last, so until the
// end the sequence can still go on from the rows that it had. After a bad file, the restore settles
// for the longest prefix that does without it.
class Restore {
 public:
  // The sequence has `rows` of `prefix`, whose last full page has the hash `last_page`. The prefix
  // must outlive this.
  Restore(DiskCache& disk, SaltedPrefix prefix, int rows, ContentHash last_page, bool has_state);

  // Whether nothing is left to import, as when the disk has no more than the sequence.
  bool is_done() const { return imported_ == nodes_.size(); }
  // What the sequence has when that is so.
  int rows() const { return rows_; }
  // The rows whose KV is on disk, with or without a checkpoint.
  int kv_rows() const { return kv_rows_; }

  // Has `step` import what has been read into the sequence's `pages` and `slot`, and starts further
  // reads. The step needs what is added to `transfers` until it is done.
  void Advance(std::span<const int> pages, int slot, internal::Step& step, Transfers& transfers);

 private:
  void LookUp();

  DiskCache& disk_;
  const SaltedPrefix prefix_;
  const int first_rows_;
  const ContentHash last_page_;
  const bool has_state_;

  int rows_ = 0;
  int kv_rows_ = 0;
  std::vector<NodeName> nodes_;  // One for each page from the first that is not full.
  size_t imported_ = 0;
  std::deque<std::shared_ptr<Transfer>> reads_;  // Of the nodes after those.
};

}  // namespace yoke
