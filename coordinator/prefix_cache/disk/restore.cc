#include "coordinator/prefix_cache/disk/restore.h"

#include <algorithm>
#include <utility>

#include "coordinator/prefix_cache/copies.h"

namespace yoke {

Restore::Restore(DiskCache& disk, SaltedPrefix prefix, int rows, ContentHash last_page,
                 bool has_state)
    : disk_(disk),
      prefix_(prefix),
      first_rows_(rows),
      last_page_(last_page),
      has_state_(has_state) {
  LookUp();
}

void Restore::LookUp() {
  NodeFolder& folder = disk_.folder();
  const int first_page = first_rows_ / kPageTokens;
  std::optional<NodeName> checkpoint;
  rows_ = kv_rows_ = first_rows_;
  nodes_.clear();
  reads_.clear();
  for (ContentHash parent = last_page_; !disk_.is_stalled();) {
    const int start = (first_page + static_cast<int>(nodes_.size())) * kPageTokens;
    const TokenSpan tokens = PageOf(prefix_.tokens, start / kPageTokens);
    for (const NodeName& name : folder.CheckpointsUnder(parent)) {
      if (name.tokens > std::ssize(tokens) || start + name.tokens <= rows_) continue;
      if (name.hash != parent.Then(tokens.first(name.tokens), prefix_.images)) continue;
      checkpoint = name;
      rows_ = start + name.tokens;
    }
    if (tokens.size() < kPageTokens) break;
    const ContentHash hash = parent.Then(tokens, prefix_.images);
    if (!folder.Holds(hash)) break;
    nodes_.push_back({std::exchange(parent, hash), kPageTokens, hash});
    kv_rows_ = start + kPageTokens;
  }
  if (!has_state_) rows_ = kv_rows_;
  nodes_.resize(rows_ / kPageTokens - first_page);
  imported_ = std::min(imported_, nodes_.size());
  if (checkpoint) nodes_.push_back(*checkpoint);
  if (!nodes_.empty()) folder.NoteUse(nodes_.back().hash);
}

void Restore::Advance(std::span<const int> pages, int slot, internal::Step& step,
                      Transfers& transfers) {
  for (; !reads_.empty() && reads_.front()->state == Transfer::State::kRead; reads_.pop_front()) {
    const Transfer& read = *transfers.emplace_back(reads_.front());
    const size_t index = first_rows_ / kPageTokens + imported_++;
    if (read.name.tokens > 0) *step.add_page_copies() = ImportCopy(read.page_buffer, pages[index]);
    if (read.name.is_checkpoint()) *step.add_state_copies() = ImportCopy(0, slot);
  }
  if (is_done()) return;
  const bool has_failed = !reads_.empty() && reads_.front()->state == Transfer::State::kFailed;
  if (has_failed || disk_.is_stalled()) LookUp();
  while (imported_ + reads_.size() < nodes_.size()) {
    std::shared_ptr<Transfer> read = disk_.StartRead(nodes_[imported_ + reads_.size()]);
    if (read == nullptr) return;
    reads_.push_back(std::move(read));
  }
}

}  // namespace yoke
