// Copies the prefix tree's nodes to disk in the background.
#pragma once

#include <deque>
#include <vector>

#include "coordinator/prefix_cache/checkpoint_pool.h"
#include "coordinator/prefix_cache/disk/disk_cache.h"
#include "proto/step.pb.h"

namespace yoke {

// Nothing ever waits for a write: a node that leaves memory before its turn is not written. Pages
// go in the order of their offers, and then checkpoints, the newest first.
class WriteBehind {
 public:
  WriteBehind(DiskCache& disk, const PrefixTree& tree, const CheckpointPool& checkpoints)
      : disk_(disk), tree_(tree), pool_(checkpoints) {}

  // Takes a full page, after its parent, or a checkpoint. One that is on disk is not written again.
  void Offer(const PrefixNode& node);
  // These two put off the eviction of a sequence's files, and make up for those that are missing.
  // They take what it has found in memory at its start, and its full pages at its end.
  void NoteHit(const PrefixTree::Path& path);
  void OfferPath(std::span<PrefixNode* const> pages);

  // Has `step` export the nodes that there are buffers for. They are added to `transfers`, for
  // DiskCache::StartWrite once the step is done.
  void Export(bool is_urgent, internal::Step& step, Transfers& transfers);

  int64_t pending() const { return std::ssize(pages_) + std::ssize(checkpoints_); }

 private:
  // The page that holds the node's tokens, or null if it cannot or need not be written.
  const PrefixNode* PageToWrite(const PrefixNode* node) const;
  bool TryExport(ContentHash hash, bool is_urgent, internal::Step& step, Transfers& transfers);
  void NoteUse(const PrefixNode& node);
  void Supersede(const PrefixNode& checkpoint);

  DiskCache& disk_;
  const PrefixTree& tree_;
  const CheckpointPool& pool_;
  std::deque<ContentHash> pages_;
  std::vector<ContentHash> checkpoints_;
};

}  // namespace yoke
