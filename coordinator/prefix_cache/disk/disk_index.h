// Which nodes the conversation folder holds, and which to evict. It touches no file.
#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "coordinator/prefix_cache/disk/node_file.h"

namespace yoke {

// A node is of no use without its ancestors, so only leaves are evicted: a conversation loses its
// end first, and using its last node keeps all of it.
class DiskIndex {
 public:
  struct Entry {
    NodeName name;
    int64_t bytes = 0;
    int64_t used_at = 0;
    bool is_written = true;   // Or else its room is only reserved, and it cannot be evicted.
    int64_t reserved_at = 0;  // Tells the file from an earlier one with its name.
  };

  int64_t bytes() const { return bytes_; }

  // Null if there is none. Valid until the next change.
  const Entry* Find(ContentHash hash) const;
  // Those that are written, the fewest tokens first.
  std::vector<NodeName> CheckpointsUnder(ContentHash parent) const;
  // The least recently used leaf, other than `kept`. Null if there is none.
  const Entry* Victim(ContentHash kept) const;

  // Replaces any entry with the same hash. The parent need not be there.
  void Put(Entry entry);
  // Removes a node and its descendants, and returns them.
  std::vector<NodeName> RemoveBranch(ContentHash hash);

 private:
  std::vector<NodeName> ChildrenOf(ContentHash parent) const;
  void Remove(ContentHash hash);
  void UpdateLeaves(ContentHash hash);

  std::map<ContentHash, Entry> entries_;
  std::set<NodeName> names_;                          // In this order, siblings are adjacent.
  std::set<std::pair<int64_t, ContentHash>> leaves_;  // By `used_at`.
  int64_t bytes_ = 0;
};

}  // namespace yoke
