#include "coordinator/prefix_cache/disk/write_behind.h"

#include <ranges>

#include "coordinator/prefix_cache/copies.h"

namespace yoke {

void WriteBehind::Offer(const PrefixNode& node) {
  if (disk_.folder().Expects(node.hash)) return;
  if (node.kind == PrefixNode::Kind::kPage) return pages_.push_back(node.hash);
  std::erase_if(checkpoints_, [&](ContentHash hash) {
    const PrefixNode* earlier = tree_.WithHash(hash);
    return earlier == nullptr || earlier == &node || pool_.IsSuperseded(*earlier);
  });
  checkpoints_.push_back(node.hash);
}

void WriteBehind::NoteHit(const PrefixTree::Path& path) {
  // If someone has emptied the folder, touching the first file shows it, and all are written anew.
  if (!path.full_pages.empty()) NoteUse(*path.full_pages.front());
  if (path.checkpoint == nullptr) return;
  NoteUse(*path.checkpoint);
  Offer(*path.checkpoint);
}

void WriteBehind::OfferPath(std::span<PrefixNode* const> pages) {
  for (const PrefixNode* page : pages) Offer(*page);
  if (!pages.empty()) NoteUse(*pages.back());
}

void WriteBehind::NoteUse(const PrefixNode& node) {
  disk_.folder().NoteUse(node.hash);
  disk_.Tidy();
}

void WriteBehind::Export(bool is_urgent, internal::Step& step, Transfers& transfers) {
  if (disk_.is_stalled()) pages_.clear();
  while (!pages_.empty() && TryExport(pages_.front(), is_urgent, step, transfers)) {
    pages_.pop_front();
  }
  if (!pages_.empty()) return;
  while (!checkpoints_.empty() && TryExport(checkpoints_.back(), is_urgent, step, transfers)) {
    checkpoints_.pop_back();
  }
}

const PrefixNode* WriteBehind::PageToWrite(const PrefixNode* node) const {
  const NodeFolder& folder = disk_.folder();
  if (node == nullptr || folder.Expects(node->hash)) return nullptr;
  const PrefixNode& parent = *node->parent;
  if (parent.kind != PrefixNode::Kind::kRoot && !folder.Expects(parent.hash)) return nullptr;
  if (node->kind == PrefixNode::Kind::kPage || node->tokens.empty()) return node;
  const auto [page, common] = PrefixTree::BestChild(parent, node->tokens);
  return common == std::ssize(node->tokens) ? page : nullptr;
}

// Returns false if the node must wait.
bool WriteBehind::TryExport(ContentHash hash, bool is_urgent, internal::Step& step,
                            Transfers& transfers) {
  const PrefixNode* node = tree_.WithHash(hash);
  const PrefixNode* page = PageToWrite(node);
  if (page == nullptr) return true;
  const NodeName name = {node->parent->hash, static_cast<int>(node->tokens.size()), hash};
  if (!disk_.MayWrite(name, is_urgent)) return false;
  std::shared_ptr<Transfer> transfer = disk_.Reserve(name);
  if (transfer == nullptr) return true;
  if (name.tokens > 0) *step.add_page_copies() = ExportCopy(page->location, transfer->page_buffer);
  if (name.is_checkpoint()) {
    *step.add_state_copies() = ExportCopy(node->location, 0);
    Supersede(*node);
  }
  transfers.push_back(std::move(transfer));
  return true;
}

// Otherwise one busy conversation's old checkpoints would evict all other conversations.
void WriteBehind::Supersede(const PrefixNode& checkpoint) {
  int successors = 0;
  for (const PrefixNode* page = checkpoint.parent; page != nullptr; page = page->parent) {
    const std::vector<NodeName> earlier = disk_.folder().CheckpointsUnder(page->hash);
    for (const NodeName& name : earlier | std::views::reverse) {
      if (page->end + name.tokens >= checkpoint.end) continue;
      if (++successors >= kTurnCheckpoints) disk_.folder().NoteSuperseded(name.hash);
    }
  }
}

}  // namespace yoke
