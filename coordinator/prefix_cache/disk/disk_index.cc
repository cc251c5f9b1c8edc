#include "coordinator/prefix_cache/disk/disk_index.h"

namespace yoke {

const DiskIndex::Entry* DiskIndex::Find(ContentHash hash) const {
  const auto found = entries_.find(hash);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<NodeName> DiskIndex::ChildrenOf(ContentHash parent) const {
  return {names_.lower_bound({parent}), names_.lower_bound({parent, kPageTokens + 1})};
}

std::vector<NodeName> DiskIndex::CheckpointsUnder(ContentHash parent) const {
  std::vector<NodeName> names(names_.lower_bound({parent}),
                              names_.lower_bound({parent, kPageTokens}));
  std::erase_if(names, [&](const NodeName& name) { return !entries_.at(name.hash).is_written; });
  return names;
}

const DiskIndex::Entry* DiskIndex::Victim(ContentHash kept) const {
  for (const auto& [used_at, hash] : leaves_) {
    if (hash != kept) return Find(hash);
  }
  return nullptr;
}

void DiskIndex::Put(Entry entry) {
  Remove(entry.name.hash);
  entries_[entry.name.hash] = entry;
  names_.insert(entry.name);
  bytes_ += entry.bytes;
  UpdateLeaves(entry.name.hash);
  UpdateLeaves(entry.name.parent);
}

std::vector<NodeName> DiskIndex::RemoveBranch(ContentHash hash) {
  const Entry* top = Find(hash);
  if (top == nullptr) return {};
  std::vector<NodeName> branch = {top->name};
  for (size_t i = 0; i < branch.size(); ++i) {
    Remove(branch[i].hash);
    for (const NodeName& child : ChildrenOf(branch[i].hash)) branch.push_back(child);
  }
  return branch;
}

void DiskIndex::Remove(ContentHash hash) {
  const auto removed = entries_.extract(hash);
  if (!removed) return;
  const Entry& entry = removed.mapped();
  names_.erase(entry.name);
  leaves_.erase({entry.used_at, hash});
  bytes_ -= entry.bytes;
  UpdateLeaves(entry.name.parent);
}

void DiskIndex::UpdateLeaves(ContentHash hash) {
  const Entry* entry = Find(hash);
  if (entry == nullptr) return;
  const auto child = names_.lower_bound({hash});
  if (entry->is_written && (child == names_.end() || child->parent != hash)) {
    leaves_.emplace(entry->used_at, hash);
  } else {
    leaves_.erase({entry->used_at, hash});
  }
}

}  // namespace yoke
